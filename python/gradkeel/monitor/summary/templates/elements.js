// Elements and words. Text is only ever added as text, so a name cannot become markup.

const byId = (id) => document.getElementById(id);
const upTo = (count) => Array.from({ length: count }, (_, index) => index);
const whole = new Intl.NumberFormat("en-US").format;
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const stepsText = (first, last) =>
  first === last ? `step ${whole(first)}` : `steps ${whole(first)} to ${whole(last)}`;

function digits(value, count = 3) {
  const rounded = Number(value.toPrecision(count));
  const isPlain = rounded === 0 || (Math.abs(rounded) >= 1e-3 && Math.abs(rounded) < 1e5);
  return isPlain ? String(rounded) : rounded.toExponential();
}

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

const cell = (className, ...children) => element("td", { className }, ...children);
const tag = (health, text = health) => element("span", { className: `tag ${health}` }, text);
const button = (text, onclick) => element("button", { type: "button", onclick }, text);

// Fills a parent with the first items, and with a button for more: thousands would be slow.
function fillInPages(parent, items, make, wrap = (more) => more, pageSize = 200) {
  const addFrom = (start) => {
    parent.append(...items.slice(start, start + pageSize).map(make));
    const rest = items.length - start - pageSize;
    if (rest <= 0) return;
    const more = wrap(button(`Show ${Math.min(rest, pageSize)} more of ${whole(rest)}`, () => {
      more.remove();
      addFrom(start + pageSize);
    }));
    parent.append(more);
  };
  parent.replaceChildren();
  addFrom(0);
}

function fillTable(id, items, makeRow) {
  const wrap = (more) => element("tr", {}, element("td", { colSpan: 99 }, more));
  fillInPages(byId(id).tBodies[0], items, makeRow, wrap);
}
