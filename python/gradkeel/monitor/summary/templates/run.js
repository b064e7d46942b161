// A run's page: which series each chart has, and what a link opens.

const { names, alerts, advice, charts } = JSON.parse(byId("run-data").textContent);
for (const alert of alerts) alert.advice = advice[alert.advice];
const places = new Map(names.map((name, layer) => [name, layer]));
const marksOf = (isWanted) => alerts.filter(isWanted).map(({ step, kind }) => ({ step, text: kind }));
const alertOf = (choices) =>
  alerts.find(({ step, kind }) => `${step}` === choices.get("step") && kind === choices.get("kind"));
const firstAlert = alerts.find((alert) => alert.spans.length);
const frozen = new Set(layersOf({ spans: charts?.frozen ?? [] }));
const firstTrainable = Math.max(names.findIndex((_, layer) => !frozen.has(layer)), 0);
const chosenLayer = () => places.get(view.get("layer")) ?? places.get(firstAlert?.name) ?? firstTrainable;

function startScalarCharts(series) {
  const draw = (id, lines, options) => byId(id) && paint(["step"], () => drawLines(id, series.extent, lines, options));
  const ofKind = (kind) => marksOf((alert) => alert.kind === kind);
  const norm = [{ series, name: "global_norm", label: "before clipping", colour: "text" }];
  draw("loss", lossLines(series), { title: "loss", mayBeLog: true, marks: marksOf(() => true) });
  draw("global_norm", norm, { title: "global gradient norm", mayBeLog: true, marks: marksOf((alert) => alert.spans.length) });
  for (const [name, title] of [["activation_rms", "RMS of output"], ["attention_logit", "largest attention logit"]]) {
    draw(name, namedLines(series, charts.lines[name]), { title, mayBeLog: true, marks: ofKind("activation") });
  }
}

const namedLines = (series, scalars, labelOf = (name) => name.slice(name.indexOf("/") + 1)) =>
  scalars.map((name, index) => ({ series, name, label: labelOf(name), colour: lineColour(index) }));
const lossLines = (series) => [
  { series, name: "loss", label: "loss", colour: "text", precision: 4 },
  ...namedLines(series, charts.lines.loss),
];

function drawLayer(series, row) {
  const draw = (id, lines, options) => {
    const known = lines.filter(({ name }) => series.has(name)).map((line) => ({ series, row, ...line }));
    byId(id).hidden = !known.length;
    return () => known.length && drawLines(id, series.extent, known, options);
  };
  // Which charts there are decides their widths, so none is drawn before that is settled.
  const drawings = [
    draw("norms", [
      { name: "norm", label: "norm", colour: "text" },
      { name: "exploding_threshold", label: "exploding threshold", colour: "large", dash: "dash" },
      { name: "vanishing_threshold", label: "vanishing threshold", colour: "small", dash: "dash" },
    ], { title: "gradient norm", isLog: true, marks: marksOf((alert) => concerns(alert, row)) }),
    draw("update-ratio", [{ name: "update_ratio", label: "update norm / weight norm", colour: "line-3" }], { isLog: true }),
    draw("entropy", [{ name: "entropy", label: "gradient entropy, in nats", colour: "line-2" }]),
    draw("betas", [
      { name: "beta1", label: "beta1 (left)", colour: "line-0", precision: 4 },
      { name: "beta2", label: "beta2 (right)", colour: "line-3", precision: 5, isOnRight: true },
    ]),
  ];
  for (const drawing of drawings) drawing();
}

// An alert about the loss or about a module's activations has no layer, so its own series is drawn.
function drawSubject(series, alert) {
  const ofModule = ["activation_rms", "activation_max", "attention_logit"].map((name) => `${name}/${alert.name}`);
  const lines = alert.kind === "loss" ? lossLines(series) : namedLines(series, ofModule, (name) => name.split("/")[0]);
  const marks = marksOf(({ subjects }) => subjects.includes(alert.name));
  const options = { title: asText(shortened(alert.name, 40)), mayBeLog: true, marks };
  drawLines("norms", series.extent, lines.filter(({ name }) => series.has(name)), options);
}

// Beside the chart are the chosen alert, or else the layer's worst, and links to its others.
function drawAdvice() {
  const own = alerts.filter((alert) => concerns(alert, chosenLayer()));
  const alert = alertOf(view) ?? own[0];
  if (!alert) {
    byId("advice").className = "unknown";
    return byId("advice").replaceChildren(element("p", {}, "This parameter has had no alerts."));
  }
  const name = alert.spans.length ? names[chosenLayer()] : alert.name;
  const evidence = name === alert.name ? alert.message : `this alert covers several parameters. In ${alert.name}, ${alert.message}`;
  const others = alert.spans.length ? own.filter((other) => other !== alert) : [];
  const list = element("ul");
  fillInPages(list, others, (other) => element("li", {}, linkToAlert(other, `${other.kind} at step ${whole(other.step)}`, name)), undefined, 5);
  byId("advice").className = alert.severity;
  byId("advice").replaceChildren(
    element("h3", {}, linkToAlert(alert, `${alert.kind} at step ${whole(alert.step)}`, name)),
    // A sentence that starts with code, such as zero_grad(), must keep its case.
    element("p", {}, `${evidence.replace(/^[a-z](?=[a-z]*[ ,])/, (letter) => letter.toUpperCase())}.`),
    element("p", {}, element("strong", {}, "What to do: "), alert.advice),
    ...(others.length ? [element("p", { className: "quiet" }, "Other alerts for this parameter:"), list] : []),
  );
}

function startFocus(series, tree) {
  const choice = byId("layer-choice");
  fillLayerChoice(names, tree);
  choice.addEventListener("change", () => choose({ layer: choice.value, step: null, kind: null }));
  follow(["layer", "step", "kind"], drawAdvice);
  paint(["layer", "step", "kind"], () => {
    const alert = alertOf(view);
    const hasLayer = !alert || alert.spans.length > 0;
    byId("layer-details").hidden = !hasLayer;
    byId("focus-title").textContent = hasLayer ? "One parameter" : alert.kind === "loss" ? "The loss" : `Activations of ${alert.name}`;
    choice.selectedIndex = -1;
    if (!hasLayer) return drawSubject(series, alert);
    choice.value = names[chosenLayer()];
    drawLayer(series, chosenLayer());
  });
}

async function startRun() {
  const series = await Series.read(charts.panels, charts.stepCount);
  const last = await Promise.all(charts.last.map(async ([name, values]) => [name, await unpacked(values)]));
  const tree = moduleTree(names);

  function open(link, { isJump, keepsZoom = false }) {
    const [alert, layer] = [alertOf(link), link.get("layer")];
    const source = alert?.kind === "loss" ? ["loss", 0] : ["norm", places.get(layer)];
    const zoom = alert && !keepsZoom ? stepsAround(series, ...source, alert.step, alert.since) : {};
    choose({ layer: layer ?? view.get("layer"), step: link.get("step"), kind: link.get("kind"), ...zoom }, { isJump });
    byId("layer").scrollIntoView();
  }

  startCharts(series.extent);
  startScalarCharts(series);
  startHeatMap({ names, frozen, series, tree, alerts, chosenLayer, open });
  startFocus(series, tree);
  startLayerTable(names, frozen, tree, Object.fromEntries(last), charts.alertCounts);
  if (charts.modules.length) fillModuleTable(charts.modules);
  followLinks(open);
}

if (alerts.length) startAlerts(alerts, names);
if (charts) await startRun();
byId("run").ariaBusy = "false";
