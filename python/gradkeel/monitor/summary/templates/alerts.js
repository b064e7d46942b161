// The table of alerts, which sorts and filters.

const BAR_DECADES = 4; // An alert this far from the usual value has a full bar.

function layersOf({ spans }) {
  return spans.flatMap(([first, last]) => upTo(last - first + 1).map((offset) => first + offset));
}

const concerns = ({ spans }, layer) => spans.some(([first, last]) => first <= layer && layer <= last);

function linkToAlert(alert, text, name = alert.name) {
  return linkTo({ ...(alert.spans.length ? { layer: name } : {}), step: alert.step, kind: alert.kind }, text);
}

// How many decades from the usual value it is, up or down. A NaN is beyond all, and no size below.
function magnitude({ isNonfinite, size }) {
  if (isNonfinite) return Number.MAX_VALUE;
  return size === null ? -1 : Math.min(Math.abs(Math.log10(Math.abs(size))), 1000);
}

function sizeOf(alert) {
  if (alert.isNonfinite) return [tag("nonfinite", "NaN or inf")];
  if (alert.size === null) return ["–"];
  const text = alert.size > 0 && alert.size < 0.5 ? `1/${digits(1 / alert.size)}` : `${digits(alert.size)}×`;
  const width = 100 * Math.min(magnitude(alert) / BAR_DECADES, 1);
  return [text, element("span", { className: `bar ${alert.severity}`, style: `width: ${width}%` })];
}

function startAlerts(alerts, names) {
  const namesOf = (alert) => (alert.spans.length ? layersOf(alert).map((layer) => names[layer]) : alert.subjects);
  // The alerts come with the worst event first, and each order starts with what matters most.
  const orders = new Map([
    ["step", (a, b) => a.step - b.step],
    ["kind", (a, b) => a.kind.localeCompare(b.kind)],
    ["size", (a, b) => magnitude(b) - magnitude(a)],
    ["layer", (a, b) => a.name.localeCompare(b.name, "en", { numeric: true })],
  ]);

  function others(alert) {
    const count = alert.spans.reduce((sum, [first, last]) => sum + last - first + 1, alert.subjects.length) - 1;
    if (!count) return "";
    const list = element("ul");
    const item = (name) => element("li", {}, alert.spans.length ? linkToAlert(alert, name, name) : name);
    const ontoggle = () => fillInPages(list, namesOf(alert).filter((name) => name !== alert.name), item);
    return element("details", { ontoggle }, element("summary", {}, `and ${whole(count)} more`), list);
  }

  const row = (alert) =>
    element("tr", {},
      cell("number", linkToAlert(alert, whole(alert.step))),
      cell("", tag(alert.severity, alert.kind)),
      cell("number size", ...sizeOf(alert)),
      cell("name", linkToAlert(alert, alert.name), others(alert)),
      cell("text", element("details", {}, element("summary", {}, alert.message), alert.advice)),
    );

  const filters = ["alert-kind", "alert-severity", "alert-text"];
  for (const id of filters) byId(id).addEventListener("input", () => choose({ [id]: byId(id).value }));
  const headings = [...byId("alerts").querySelectorAll("th[data-order]")];
  for (const heading of headings) {
    const { order } = heading.dataset;
    heading.addEventListener("click", () => choose({ order: view.get("order") === order ? `-${order}` : order }));
  }

  follow([...filters, "order"], () => {
    const [kind, severity, text] = filters.map((id) => (byId(id).value = view.get(id) ?? ""));
    const has = (words) => words.toLowerCase().includes(text.trim().toLowerCase());
    const matching = names.map(has);
    const isWanted = (alert) =>
      [alert.kind, ""].includes(kind) && [alert.severity, ""].includes(severity) &&
      ([alert.message, ...alert.subjects].some(has) || layersOf(alert).some((layer) => matching[layer]));
    const wanted = alerts.filter(isWanted);

    const [, minus, order] = /^(-?)(.*)$/s.exec(view.get("order") ?? "");
    if (orders.has(order)) wanted.sort((a, b) => (minus ? -1 : 1) * orders.get(order)(a, b));
    for (const heading of headings) {
      const isRising = Boolean(minus) === (order === "size");
      heading.ariaSort = heading.dataset.order !== order ? null : isRising ? "ascending" : "descending";
    }
    const count = wanted.length < alerts.length ? `${whole(wanted.length)} of ` : "";
    byId("alert-count").textContent = `${count}${counted(alerts.length, "alert")}${orders.has(order) ? "" : ", the worst event first"}`;
    fillTable("alerts", wanted, row);
  });
}
