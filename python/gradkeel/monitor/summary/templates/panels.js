// Reading the series that panels.py has packed.

async function unpacked({ shift, data }) {
  const text = atob(data);
  const deflated = new Uint8Array(text.length);
  for (let index = 0; index < text.length; ++index) deflated[index] = text.charCodeAt(index);
  const stream = new Response(deflated).body.pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const count = bytes.length / 4;
  const result = new Int32Array(count);
  for (let index = 0, code = 0; index < count; ++index) {
    let change = 0;
    for (let plane = 0; plane < 4; ++plane) change |= bytes[plane * count + index] << (8 * plane);
    code += (change >>> 1) ^ -(change & 1);
    result[index] = code << shift;
  }
  return new Float32Array(result.buffer);
}

async function readPanel({ steps, series, rows, isCloseUp = false }) {
  let step = 0;
  const ends = steps.map((change) => (step += change));
  const [firsts, lasts] = [0, 1].map((side) => ends.filter((_, index) => index % 2 === side));
  const read = async ([name, extremes]) => [name, await Promise.all(extremes.map(unpacked))];
  return {
    firsts, lasts, isCloseUp,
    series: new Map(await Promise.all(series.map(read))),
    rows: rows && new Map(rows.map((layer, row) => [layer, row])),
  };
}

const holds = (panel, name, row) => panel.series.has(name) && (panel.rows?.has(row) ?? true);

// A run's series. Those that belong to no layer have just the row 0.
class Series {
  static async read(panels, stepCount) {
    return new Series(await Promise.all(panels.map(readPanel)), stepCount);
  }

  constructor(panels, stepCount) {
    this.panels = panels.filter((panel) => !panel.isCloseUp).sort((a, b) => b.firsts.length - a.firsts.length);
    this.closeUps = panels.filter((panel) => panel.isCloseUp);
    const { firsts, lasts } = panels[0];
    this.extent = [firsts[0], lasts.at(-1)];
    // How far apart the recorded steps are, and how far the bins of the norms.
    this.stride = Math.max(1, Math.round((lasts.at(-1) - firsts[0]) / Math.max(stepCount - 1, 1)));
    this.binWidth = firsts.length > 1 ? firsts[1] - firsts[0] : 1;
  }

  has(name) {
    return this.panels.some((panel) => panel.series.has(name));
  }

  closeUpAt(name, row, step) {
    const margin = ({ firsts, lasts }) => Math.min(step - firsts[0], lasts.at(-1) - step);
    const found = this.closeUpsOf(name, row).filter((panel) => margin(panel) >= 0);
    return found.sort((a, b) => margin(b) - margin(a))[0];
  }

  closeUpsOf(name, row) {
    return this.closeUps.filter((panel) => holds(panel, name, row));
  }

  // Calls visit(first, last, low, high, next) in order for the bins that reach into these steps,
  // where next is the step at which the following bin begins.
  eachBin(name, row, [from, to], visit) {
    const base = this.panels.find((panel) => holds(panel, name, row)); // The finest comes first.
    if (!base) return;
    const visitPanel = ({ firsts, lasts, series, rows }, isWanted) => {
      const [lows, highs = lows] = series.get(name);
      const start = (rows?.get(row) ?? row) * firsts.length;
      for (let bin = 0; bin < firsts.length && firsts[bin] <= to; ++bin) {
        const next = firsts[bin + 1] ?? lasts[bin] + 1;
        if (next > from && isWanted(firsts[bin], lasts[bin])) {
          visit(firsts[bin], lasts[bin], lows[start + bin], highs[start + bin], next);
        }
      }
    };
    const closeUp = this.closeUpFor(name, row, from, to, base);
    if (!closeUp) return visitPanel(base, () => true);
    // A bin that overlaps the close-up is left out, or its spike would be drawn a second time.
    visitPanel(base, (_, last) => last < closeUp.firsts[0]);
    visitPanel(closeUp, () => true);
    visitPanel(base, (first) => first > closeUp.lasts.at(-1));
  }

  // A close-up is used once it would fill a good part of the chart, or the bins would be few.
  closeUpFor(name, row, from, to, base) {
    const width = base.lasts[0] - base.firsts[0];
    if (!width) return undefined;
    const overlap = ({ firsts, lasts }) => Math.min(to, lasts.at(-1)) - Math.max(from, firsts[0]);
    const [best] = this.closeUpsOf(name, row).sort((a, b) => overlap(b) - overlap(a));
    const isNear = best && overlap(best) >= 0 && to - from <= 4 * Math.max(overlap(best), width);
    return isNear ? best : undefined;
  }

  // Returns the bins that have a value, joined so that there are at most about this many.
  points(name, row, [from, to], count) {
    const points = [];
    const width = (to - from + 1) / count;
    this.eachBin(name, row, [from, to], (first, last, low, high) => {
      if (Number.isNaN(high)) return;
      const point = points.at(-1);
      if (!point || first - point.first >= width) return void points.push({ first, last, low, high });
      Object.assign(point, { last, low: Math.min(point.low, low), high: Math.max(point.high, high) });
    });
    return points;
  }
}
