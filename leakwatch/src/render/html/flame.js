"use strict";
// Names come from the watched job: they reach the page only as textContent and title.
const ROW = 19;
const byId = (id) => document.getElementById(id);
const whole = JSON.parse(byId("tree").textContent);
let tree, zoomed;

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const share = (bytes) => `${size(bytes)}, ${(100 * bytes / whole.bytes).toFixed(1)}%`;
const isOwn = (node) => node.style.includes("own") || node.style === "root";
const leadsToOwn = (node) => node.children.some((child) => isOwn(child) || leadsToOwn(child));

// Folded, these are left out: the interpreter's frames, library frames above the user's own code,
// and direct recursion. Like siblings then merge.
function arrange(nodes, parent, folded) {
  const merged = new Map();
  const add = (node) => {
    const isNoise = node.style.includes("interpreter") || node.name === parent?.name || (!isOwn(node) && leadsToOwn(node));
    if (folded && isNoise) return node.children.forEach(add);
    if (!merged.has(node.name)) merged.set(node.name, { ...node, parent, bytes: 0, children: [] });
    merged.get(node.name).bytes += node.bytes;
    merged.get(node.name).children.push(...node.children);
  };
  nodes.forEach(add);
  for (const node of merged.values()) node.children = arrange(node.children, node, folded);
  return [...merged.values()].sort((a, b) => b.bytes - a.bytes);
}

function draw() {
  const wanted = byId("search").value.toLowerCase();
  const matches = (node) => wanted !== "" && node.name.toLowerCase().includes(wanted);
  const boxes = [];
  let rows = 0;
  const box = (node, row, left, width) => {
    const element = document.createElement("button");
    element.className = `frame ${node.style}${matches(node) ? " match" : ""}`;
    element.style.cssText = `top:${row * ROW}px;left:${left}%;width:${width}%`;
    element.textContent = node.name;
    element.title = `${node.name}: ${share(node.bytes)}`;
    element.onmouseenter = element.onfocus = () => (byId("detail").textContent = element.title);
    element.onclick = () => { zoomed = node; draw(); };
    boxes.push(element);
    rows = Math.max(rows, row + 1);
  };
  const place = (node, row, left) => {
    const width = 100 * node.bytes / zoomed.bytes;
    if (width < 0.15) return;
    box(node, row, left, width);
    for (const child of node.children) {
      place(child, row + 1, left);
      left += 100 * child.bytes / zoomed.bytes;
    }
  };
  const ancestors = [];
  for (let node = zoomed.parent; node; node = node.parent) ancestors.unshift(node);
  ancestors.forEach((node, row) => box(node, row, 0, 100));
  place(zoomed, ancestors.length, 0);
  byId("flame").replaceChildren(...boxes);
  byId("flame").style.height = `${rows * ROW}px`;
  const matched = (node) => (matches(node) ? node.bytes : node.children.reduce((sum, child) => sum + matched(child), 0));
  byId("matched").textContent = wanted && `matched: ${share(matched(tree))}`;
}

function rebuild() {
  [tree] = arrange([whole], null, !byId("libraries").checked);
  zoomed = tree;
  draw();
}

byId("search").oninput = draw;
byId("libraries").onchange = rebuild;
rebuild();
