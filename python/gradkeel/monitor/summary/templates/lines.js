// Charts of series over the steps.

const middleOf = ({ first, last }) => (first + last) / 2;

// A bin that fills much of the chart is drawn across its steps, since its middle may be out of view.
function placed(point, [from, to]) {
  if (point.last - point.first < (to - from) / 10 || point.first === point.last) return [{ ...point, x: middleOf(point) }];
  return [Math.max(point.first, from), Math.min(point.last, to)].map((x) => ({ ...point, x }));
}

// A line is { series, name, row, label, colour }, and may have a dash or be on the right axis.
// A mark is { step, text }. The chosen step gets an upright line.
function drawLines(id, extent, lines, { title, isLog = false, mayBeLog = false, marks = [], markName = "alert" } = {}) {
  const chart = byId(id);
  const steps = chosenSteps(extent);
  const count = Math.max(chart.clientWidth / 2, 50);
  const pointsOf = ({ series, name, row = 0 }) => series.points(name, row, steps, count).flatMap((point) => placed(point, steps));
  const drawn = lines.map((line) => ({ ...line, points: pointsOf(line) }));
  const values = drawn.flatMap((line) => line.points.flatMap(({ low, high }) => [low, high]));
  const decades = decadesOf(values);
  const hasLogAxis = isLog || (mayBeLog && decades > 1 && values.every((value) => value > 0));
  const isDrawable = (value) => Number.isFinite(value) && (value > 0 || !hasLogAxis);
  const traces = [
    ...drawn.flatMap((line) => lineTraces(line, isDrawable)),
    ...edgeTraces(drawn, hasLogAxis),
    ...markTraces(marks.filter(({ step }) => step >= steps[0] && step <= steps[1]), markName, steps, count),
  ];
  const step = chosenStep();
  const upright = {
    type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, layer: "below",
    line: { color: colour("link"), width: 1.5, dash: "dot" },
  };
  plot(chart, steps, traces, {
    showlegend: true,
    shapes: step === null ? [] : [upright],
    yaxis: axis({
      type: hasLogAxis ? "log" : "linear", title: { text: title, standoff: 6 }, automargin: true, nticks: 6,
      // Over a decade or two, Plotly would label every digit, and the labels would overlap.
      dtick: hasLogAxis && decades > 0.7 && decades < 2.5 ? "D2" : undefined,
    }),
    // What has no value is drawn against the chart's edges, so that it cannot be read as one.
    yaxis2: axis({ overlaying: "y", range: [0, 1], visible: false }),
    yaxis3: axis({ overlaying: "y", side: "right", showgrid: false, tickmode: "auto", automargin: true }),
  });
}

function decadesOf(values) {
  const logs = values.map(Math.log10).filter(Number.isFinite);
  return logs.reduce((a, b) => Math.max(a, b), -Infinity) - logs.reduce((a, b) => Math.min(a, b), Infinity);
}

// A point that stands for several steps is drawn as a band from their lowest to their highest.
function lineTraces({ points, label, colour: name, dash, isOnRight, precision }, isDrawable) {
  const values = (side) => points.map((point) => (isDrawable(point[side]) ? point[side] : null));
  const describe = ({ first, last, low, high }) => {
    const range = [...new Set([low, high].map((value) => (Number.isFinite(value) ? digits(value, precision) : "NaN or inf")))];
    return `${asText(label)}<br>${stepsText(first, last)}: ${range.join(" to ")}`;
  };
  const common = {
    x: points.map(({ x }) => x), text: points.map(describe), hoverinfo: "text", yaxis: isOnRight ? "y3" : "y",
    name: asText(shortened(label, 30)), legendgroup: label, mode: "lines", marker: { size: 4, color: colour(name) },
  };
  const line = { color: colour(name), width: 1.3, dash };
  const highs = { ...common, y: values("high"), line, mode: points.length <= 100 && !dash ? "lines+markers" : "lines" };
  if (dash || points.every(({ low, high }) => low === high)) return [highs];
  // Each unbroken stretch is a polygon, along its highs and back along its lows.
  const stretches = [[]];
  for (const point of points) {
    if (isDrawable(point.low) && isDrawable(point.high)) stretches.at(-1).push(point);
    else stretches.push([]);
  }
  const outline = (out, back) =>
    stretches.flatMap((own) => [...own.map((point) => point[out]), ...own.map((point) => point[back]).reverse(), null]);
  const band = {
    ...common, x: outline("x", "x"), y: outline("high", "low"), text: undefined, hoverinfo: "skip", showlegend: false,
    fill: "toself", fillcolor: colour(name, 0.25), line: { color: colour(name, 0.4), width: 0.6 },
  };
  return [band, highs];
}

// NaN and inf get a cross at the top, over an upright bar. A log axis has no place for zero either.
function edgeTraces(lines, hasLogAxis) {
  const where = (isMet) =>
    lines.flatMap((line) => line.points.filter((point) => !line.dash && isMet(point)).map((point) => ({ ...point, line })));
  const markers = (points, name, y, marker) => ({
    x: points.map(({ x }) => x), y: points.map(() => y), yaxis: "y2", mode: "markers", name, marker, hoverinfo: "text",
    text: points.map(({ first, last, line }) => `${asText(line.label)}<br>${stepsText(first, last)}: ${name}`),
  });
  const nonfinite = where(({ high }) => high === Infinity);
  const zeros = where(({ low }) => hasLogAxis && low === 0);
  const bars = {
    x: nonfinite.flatMap(({ x }) => [x, x, null]), y: nonfinite.flatMap(() => [0, 1, null]),
    yaxis: "y2", mode: "lines", line: { color: colour("nonfinite", 0.3), width: 3 }, showlegend: false, hoverinfo: "skip",
  };
  return [
    bars,
    markers(nonfinite, "NaN or inf", 0.96, { symbol: "x", size: 10, color: colour("nonfinite") }),
    markers(zeros, "zero", 0.03, { symbol: "triangle-down", size: 7, color: colour("quiet") }),
  ].filter((trace) => trace.x.length);
}

function markTraces(marks, name, [from, to], count) {
  // Of marks that would cover each other, the first is drawn.
  const places = new Map(marks.toReversed().map((mark) => [Math.round(((mark.step - from) * count) / (to - from + 1)), mark]));
  const shown = [...places.values()];
  const trace = {
    x: shown.map(({ step }) => step), y: shown.map(() => 0.04), yaxis: "y2", mode: "markers", name,
    text: shown.map(({ step, text }) => `step ${whole(step)}: ${asText(text)}`), hoverinfo: "text",
    marker: { symbol: "circle-open", size: 9, color: colour("ring"), line: { width: 2 } },
  };
  return shown.length ? [trace] : [];
}

// Returns the steps to show around one step, or around a slow change that began earlier.
function stepsAround(series, name, row, step, since) {
  const closeUp = series.closeUpAt(name, row, step);
  const start = since ?? step;
  if (closeUp && start > closeUp.firsts[0]) return { from: closeUp.firsts[0], to: closeUp.lasts.at(-1) };
  const reach = Math.max(32 * series.stride, 10 * series.binWidth, step - start);
  return { from: Math.max(start - reach, series.extent[0]), to: Math.min(step + reach, series.extent[1]) };
}
