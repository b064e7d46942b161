// What the reader has chosen. It is kept in the address, so a reload, Back and a link all work.

let view = new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");
const viewers = [];

// Calls draw now, and again whenever one of these keys of the view changes.
function follow(keys, draw) {
  viewers.push({ keys, draw });
  draw();
}

function adopt(next) {
  const before = view;
  view = next;
  for (const { keys, draw } of viewers) {
    if (keys.some((key) => before.get(key) !== next.get(key))) draw();
  }
}

// A key that is given as null or as an empty text is removed.
function choose(changes, { isJump = false } = {}) {
  const next = new URLSearchParams(view);
  for (const [key, value] of Object.entries(changes)) {
    if (value === null || value === "") next.delete(key);
    else next.set(key, value);
  }
  // With a bare "#", a reload would scroll to the top.
  const address = next.size ? `#${next}` : location.href.split("#")[0];
  history[isJump ? "pushState" : "replaceState"](null, "", address);
  adopt(next);
}

const linkTo = (choices, text) => element("a", { href: `#${new URLSearchParams(choices)}` }, text);
const chosenStep = () => (/^-?\d+$/.test(view.get("step")) ? Number(view.get("step")) : null);

// The steps in view, within those that there are.
function chosenSteps([first, last]) {
  const bound = (key, otherwise) => (view.get(key) ? Number(view.get(key)) : otherwise);
  const [from, to] = [Math.max(bound("from", first), first), Math.min(bound("to", last), last)];
  return from <= to ? [from, to] : [first, last];
}

// Has links to a layer or a step go to open(), which also gets an address that was pasted in.
function followLinks(open) {
  document.addEventListener("click", (event) => {
    const address = event.target.closest("a")?.getAttribute("href") ?? "";
    if (!/^#.*=/.test(address) || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    open(new URLSearchParams(address.slice(1)), { isJump: true });
  });
  const isBareLink = () => view.has("step") && !view.has("from");
  if (isBareLink() && performance.getEntriesByType("navigation")[0]?.type === "navigate") open(view, {});
}

addEventListener("popstate", () => {
  // Any other address leads to another part of the page.
  if (!location.hash || location.hash.includes("=")) adopt(new URLSearchParams(location.hash.slice(1)));
});
