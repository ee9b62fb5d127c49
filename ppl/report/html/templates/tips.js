"use strict";
// Tells the style sheet how wide each table's columns are. In rem, so that it holds on paper too.
const rem = parseFloat(getComputedStyle(document.documentElement).fontSize);
for (const box of document.querySelectorAll(".fit")) {
  const table = box.firstElementChild;
  box.style.containerType = "normal";
  table.style.width = "min-content";
  // A table in closed <details> may have no width. Text does not scale exactly, hence the margin.
  if (table.offsetWidth) box.style.fontSize = `${(1.02 * table.offsetWidth) / rem}rem`;
  box.style.containerType = table.style.width = "";
}

// Shows a token's figures on hover and on focus. The text reaches the page only through textContent.
const tip = document.getElementById("tip");
const labels = [...tip.querySelectorAll("th")].map((heading) => heading.textContent);
const FIGURES = 4;
const MARGIN = 8;
let shown = null;

function show(token) {
  shown?.removeAttribute("aria-describedby");
  shown = token;
  tip.hidden = !token;
  if (!token) return;
  const [heading, ...lines] = token.dataset.tip.split("\n");
  tip.querySelector("strong").textContent = heading;
  const body = tip.querySelector("tbody");
  body.replaceChildren();
  for (const line of lines) {
    const row = body.insertRow();
    for (const [at, field] of line.split("\t").entries()) {
      const cell = row.insertCell();
      cell.textContent = field;
      // A narrow screen has no room for columns, so there each figure carries its own label.
      if (at >= labels.length - FIGURES) cell.dataset.label = labels[at];
    }
  }
  token.setAttribute("aria-describedby", tip.id);
  place();
}

function place() {
  if (!shown) return;
  const { clientWidth, clientHeight } = document.documentElement;
  const token = shown.getClientRects()[0];
  const panel = shown.closest(".passages").getBoundingClientRect();
  tip.hidden = token.bottom < Math.max(panel.top, 0) || token.top > Math.min(panel.bottom, clientHeight);
  // From the left edge, so that its last place does not narrow it.
  tip.style.left = "0";
  const { width, height } = tip.getBoundingClientRect();
  const fitsBelow = token.bottom + height + 2 * MARGIN <= clientHeight;
  tip.style.top = `${Math.max(fitsBelow ? token.bottom + MARGIN : token.top - height - MARGIN, MARGIN)}px`;
  tip.style.left = `${Math.max(Math.min(token.left, clientWidth - width - MARGIN), MARGIN)}px`;
}

const tokenOf = (element) => element?.closest?.("[data-tip]") ?? null;

// Each panel is one stop for Tab, and the arrow keys move within it.
for (const panel of document.querySelectorAll(".reading")) {
  const tokens = [...panel.querySelectorAll("[data-tip]")];
  let current = tokens[0];
  if (!current) continue;
  current.tabIndex = 0;
  panel.addEventListener("focusin", (event) => {
    if (!tokenOf(event.target)) return;
    current.tabIndex = -1;
    current = event.target;
    current.tabIndex = 0;
    show(current);
  });
  panel.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const at = tokens.indexOf(current);
    const next = {
      ArrowRight: () => tokens[at + 1],
      ArrowLeft: () => tokens[at - 1],
      ArrowDown: () => onAnotherLine(current, tokens.slice(at + 1), 1),
      ArrowUp: () => onAnotherLine(current, tokens.slice(0, at).reverse(), -1),
      Home: () => tokens[0],
      End: () => tokens.at(-1),
    }[event.key]?.();
    if (!next) return;
    event.preventDefault();
    next.focus();
  });
}

// A link that is followed by keyboard, which counts no clicks, takes the focus into its document. Back returns it.
let followed = null;
for (const link of document.querySelectorAll('a[href^="#document-"]')) {
  link.addEventListener("click", (event) => {
    followed = event.detail ? null : link;
    if (!followed) return;
    event.preventDefault();
    location.hash = link.hash;
    document.querySelector(`${link.hash} + .passage [data-tip]`).focus();
  });
}
window.addEventListener("hashchange", () => {
  if (!followed || followed.hash === location.hash) return;
  followed.focus();
  followed = null;
});

// The token nearest to `from` on the first line that `tokens` reach in this direction.
function onAnotherLine(from, tokens, direction) {
  const origin = from.getClientRects()[0];
  let best, bestBox;
  for (const token of tokens) {
    const box = token.getClientRects()[0];
    const isBeyond = (other) => direction * (box.top - other.top) > origin.height / 2;
    if (bestBox && isBeyond(bestBox)) break;
    const isNearer = !bestBox || Math.abs(box.left - origin.left) < Math.abs(bestBox.left - origin.left);
    if (isBeyond(origin) && isNearer) [best, bestBox] = [token, box];
  }
  return best;
}

// Not on pointerover, which also fires when the arrow keys scroll the text under a resting pointer.
let hovered = null;
document.addEventListener("pointermove", (event) => {
  if (tokenOf(event.target) === hovered) return;
  hovered = tokenOf(event.target);
  show(hovered ?? tokenOf(document.activeElement));
});
document.addEventListener("focusout", () => show(null));
document.addEventListener("keydown", (event) => event.key === "Escape" && show(null));
document.addEventListener("scroll", place, true);
window.addEventListener("resize", place);
