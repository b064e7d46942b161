// A comparison's page, on which each chart has a line for each run.

const { names, runs, partings } = JSON.parse(byId("run-data").textContent);
for (const run of runs) run.series = await Series.read(run.panels, run.stepCount);
const extent = [Math.min(...runs.map((run) => run.series.extent[0])), Math.max(...runs.map((run) => run.series.extent[1]))];
const chosenLayer = () => [view.get("layer"), partings[0]?.layer, names[0]].map((name) => names.indexOf(name)).find((layer) => layer >= 0);

const overlays = [
  { name: "loss", title: "loss", mayBeLog: true },
  { name: "global_norm", title: "global gradient norm", mayBeLog: true },
  { name: "norm", title: "gradient norm", isLog: true, isOfLayer: true },
  { name: "update_ratio", title: "update norm / weight norm", isLog: true, isOfLayer: true },
];
for (const { name } of overlays) byId(name).hidden = !runs.some((run) => run.series.has(name));
byId("totals").hidden = byId("loss").hidden && byId("global_norm").hidden;

startCharts(extent);
for (const { name, isOfLayer, ...options } of overlays.filter(({ name }) => !byId(name).hidden)) {
  paint(isOfLayer ? ["step", "layer"] : ["step"], () => {
    const lines = runs.map(({ series, label, layers }, index) => ({
      series, label, name, colour: lineColour(index), row: isOfLayer ? layers.indexOf(chosenLayer()) : 0,
    }));
    const known = lines.filter(({ series, row }) => row >= 0 && series.has(name));
    drawLines(name, extent, known, { ...options, marks: partings, markName: "first difference" });
  });
}

const choice = byId("layer-choice");
fillLayerChoice(names, moduleTree(names));
choice.addEventListener("change", () => choose({ layer: choice.value }));
follow(["layer"], () => (choice.value = names[chosenLayer()]));

followLinks((link, { isJump }) => {
  const step = Number(link.get("step"));
  const zoom = stepsAround(runs[0].series, "norm", names.indexOf(link.get("layer")), step);
  choose({ layer: link.get("layer") ?? view.get("layer"), step, ...zoom }, { isJump });
  byId(byId("totals").hidden ? "layer" : "totals").scrollIntoView();
});
byId("run").ariaBusy = "false";
