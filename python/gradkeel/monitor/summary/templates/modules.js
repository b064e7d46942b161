// The layers as a tree of modules, by the dots in their names.

const MAX_CHILDREN = 64;
const MAX_ROWS = 128;

// A node is { name, layers, children, parent }. One without children is a layer.
function moduleTree(names) {
  const paths = names.map((name) => name.split("."));
  const build = (layers, depth) => {
    if (layers.length === 1) return { name: names[layers[0]], layers, children: [] };
    // A name that ends here has no further part, and is a group by itself.
    const groups = [...Map.groupBy(layers, (layer) => paths[layer][depth]).values()];
    if (groups.length === 1) return build(layers, depth + 1);
    const children = groups.map((group) => build(group, depth + 1));
    return parentOf(paths[layers[0]].slice(0, depth).join("."), children);
  };
  const top = build(upTo(names.length), 0);
  return top.children.length ? top : parentOf("", [top]);
}

// Returns a count such as "12 trainable parameter tensors (76 frozen)".
function describeParameters({ layers }, frozen) {
  const count = layers.filter((layer) => frozen.has(layer)).length;
  return counted(layers.length - count, "trainable parameter tensor") + (count ? ` (${whole(count)} frozen)` : "");
}

// A long list, such as a model's blocks, is split into stretches of neighbours.
function parentOf(name, members) {
  const size = Math.ceil(members.length / MAX_CHILDREN);
  const stretch = (index) => {
    const own = members.slice(index * size, (index + 1) * size);
    return own.length === 1 ? own[0] : parentOf(`${own[0].name} to ${own.at(-1).name.slice(name && name.length + 1)}`, own);
  };
  const children = members.length > MAX_ROWS ? upTo(Math.ceil(members.length / size)).map(stretch) : members;
  const node = { name, children, layers: children.flatMap((child) => child.layers) };
  for (const child of children) child.parent = node;
  return node;
}

// Returns the deepest level under a node that is not too long to show.
function rowsUnder(node) {
  let rows = node.children;
  for (;;) {
    const deeper = rows.flatMap((row) => (row.children.length ? row.children : [row]));
    if (deeper.length === rows.length || deeper.length > MAX_ROWS) return rows;
    rows = deeper;
  }
}

function findModule(node, name) {
  if (node.children.length && node.name === name) return node;
  for (const child of node.children) {
    const found = findModule(child, name);
    if (found) return found;
  }
  return undefined;
}

function fillLayerChoice(names, tree) {
  const option = (layer) => new Option(names[layer], names[layer]);
  const entry = (row) =>
    row.children.length ? element("optgroup", { label: row.name }, ...row.layers.map(option)) : option(row.layers[0]);
  byId("layer-choice").append(...rowsUnder(tree).map(entry));
}
