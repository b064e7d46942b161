// The tables of the last step. A module's row stands for its layers, and unfolds.

const HEALTHS = ["healthy", "warning", "critical"];
const nonfiniteTag = (value) => tag("nonfinite", Number.isNaN(value) ? "NaN" : value < 0 ? "-inf" : "inf");

function startLayerTable(names, frozen, tree, { health, ...columns }, alertCounts) {
  const rankOf = (layer) => (health[layer] >= 0 ? health[layer] : -1);
  const summarized = (node) => {
    const watched = node.layers.filter((layer) => rankOf(layer) >= 0);
    return {
      node,
      rank: watched.reduce((worst, layer) => Math.max(worst, rankOf(layer)), -1),
      alerts: node.layers.reduce((sum, layer) => sum + alertCounts[layer], 0),
      norm: Math.sqrt(watched.reduce((sum, layer) => sum + columns.norm[layer] ** 2, 0)),
    };
  };
  const worstFirst = (nodes) => nodes.map(summarized).sort((a, b) => b.rank - a.rank || b.alerts - a.alerts);

  function row({ node, rank, alerts, norm }, depth) {
    const isModule = node.children.length > 0;
    // A watched layer always has a norm. In the other columns, NaN is a value that is not known.
    const number = (name) => {
      if (name === "norm") return rank < 0 ? "–" : Number.isFinite(norm) ? digits(norm) : nonfiniteTag(norm);
      const value = columns[name][node.layers[0]];
      if (isModule) return "";
      return Number.isNaN(value) ? "–" : Number.isFinite(value) ? digits(value) : nonfiniteTag(value);
    };
    const label = isModule ? unfolder(node, depth) : linkTo({ layer: node.name }, node.name);
    return element("tr", { depth },
      element("td", { className: "name", style: `padding-left: ${0.6 + depth}rem` }, label),
      cell("", rank >= 0 ? tag(HEALTHS[rank]) : tag("unwatched", node.layers.every((layer) => frozen.has(layer)) ? "frozen" : "frozen or removed")),
      cell("number", whole(alerts)),
      ...Object.keys(columns).map((name) => cell("number", number(name))),
    );
  }

  function unfolder(node, depth) {
    const toggle = button(`${node.name}: ${describeParameters(node, frozen)}`, () => {
      const own = toggle.closest("tr");
      const wasOpen = toggle.ariaExpanded === "true";
      toggle.ariaExpanded = String(!wasOpen);
      while (own.nextElementSibling?.depth > depth) own.nextElementSibling.remove();
      if (!wasOpen) own.after(...worstFirst(rowsUnder(node)).map((child) => row(child, depth + 1)));
    });
    toggle.ariaExpanded = "false";
    return toggle;
  }

  const search = byId("layer-text");
  search.addEventListener("input", () => choose({ "layer-text": search.value }));
  follow(["layer-text"], () => {
    const text = (search.value = view.get("layer-text") ?? "").trim().toLowerCase();
    const asNode = (name, layer) => (name.toLowerCase().includes(text) ? { name, layers: [layer], children: [] } : []);
    fillTable("layers", worstFirst(text ? names.flatMap(asNode) : rowsUnder(tree)), (entry) => row(entry, 0));
  });
}

function fillModuleTable(modules) {
  const number = (text) => cell("number", /nan|inf/.test(text) ? tag("nonfinite", text.replace("nan", "NaN")) : text);
  fillTable("modules", modules, ([name, ...values]) => element("tr", {}, cell("name", name), ...values.map(number)));
}
