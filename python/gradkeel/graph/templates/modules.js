const section = document.currentScript.parentElement;
const body = section.querySelector("tbody");
const titles = [...section.querySelectorAll("th")];

// The rows come in the model's order, each followed by those inside it.
const lineage = [];
for (const [order, row] of [...body.rows].entries()) {
  const depth = Number(row.dataset.depth);
  const module = { row, order, toggle: row.querySelector("button"), children: [] };
  lineage[depth - 1]?.children.push(module);
  lineage[depth] = module;
}
const root = lineage[0];

const isOpen = (toggle) => toggle?.getAttribute("aria-expanded") === "true";

const fold = (module = root, isHidden = false) => {
  module.row.hidden = isHidden;
  for (const child of module.children) fold(child, isHidden || !isOpen(module.toggle));
};

// Modules are sorted among their siblings, so that each stays under its parent.
const sort = (title, direction) => {
  for (const other of titles) other.removeAttribute("aria-sort");
  title.setAttribute("aria-sort", direction);
  const column = title.cellIndex;
  const sign = direction === "ascending" ? 1 : -1;
  const key = (module) => (column ? Number(module.row.cells[column].dataset.amount) : module.order);
  const place = (module) => {
    body.append(module.row);
    module.children.sort((a, b) => sign * (key(a) - key(b)) || a.order - b.order).forEach(place);
  };
  place(root);
};

for (const title of titles) {
  const [first, second] = title.cellIndex ? ["descending", "ascending"] : ["ascending", "descending"];
  title.addEventListener("click", () => sort(title, title.getAttribute("aria-sort") === first ? second : first));
}
body.addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  target.setAttribute("aria-expanded", !isOpen(target));
  fold();
});
for (const button of section.querySelectorAll("[data-open]")) {
  button.addEventListener("click", () => {
    for (const toggle of body.querySelectorAll("button")) toggle.setAttribute("aria-expanded", button.dataset.open);
    root.toggle?.setAttribute("aria-expanded", true);
    fold();
  });
}

const byCost = section.querySelector("[aria-sort]");
if (byCost) sort(byCost, "descending");
fold();

// Siblings that cost more in all may push the costliest module out of the table's frame.
const costliest = body.querySelector(".graph-costliest");
const frame = section.querySelector(".scroll");
if (costliest && costliest.offsetTop + costliest.offsetHeight > frame.clientHeight) {
  frame.scrollTop = costliest.offsetTop - frame.clientHeight / 2;
}
