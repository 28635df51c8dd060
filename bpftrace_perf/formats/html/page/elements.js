// Profiled names reach the page only through these functions and the canvas, always as text, never as markup.

function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function createStyledElement(tag, style, ...children) {
  const node = createElement(tag, {}, ...children);
  Object.assign(node.style, style);
  return node;
}

const getById = id => document.getElementById(id);
const isDark = () => document.documentElement.classList.contains("dark");
const formatInteger = number => Math.round(number).toLocaleString("en-US");
const formatAmount = (amount, unit) =>
  unit === "nanoseconds" ? `${(amount / 1e6).toLocaleString("en-US")} ms` : `${formatInteger(amount)}${unit === "count" ? "" : ` ${unit}`}`;
const formatPercent = share => Number.isNaN(share) ? "-" : `${(100 * share).toFixed(share && share < 0.001 ? 3 : 1)}%`;

// `describe` returns the tooltip text for a mouse event, or null.
function addTooltip(target, describe) {
  const tip = getById("tip");
  target.onmouseleave = () => { tip.hidden = true; };
  target.onmousemove = event => {
    tip.textContent = describe(event) ?? "";
    tip.hidden = !tip.textContent;
    tip.style.left = 0;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24))}px`;
    const fitsBelow = event.clientY + 18 + tip.offsetHeight < innerHeight;
    tip.style.top = `${event.clientY + (fitsBelow ? 18 : -8 - tip.offsetHeight)}px`;
  };
}

// Matches `text` as a regular expression or as a substring, since names such as operator[] contain metacharacters.
function createMatcher(text) {
  const substring = text.toLowerCase();
  let pattern = null;
  try {
    pattern = new RegExp(text, "i");
  } catch {}
  return name => name.toLowerCase().includes(substring) || Boolean(pattern?.test(name));
}
