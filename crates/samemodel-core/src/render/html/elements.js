// Building blocks. A model's text reaches the page only as text nodes and attribute values, never as markup.

const select = (selector) => document.querySelector(selector);

/** Spells out the characters that would hide or reorder text. */
const printable = (text) =>
  text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (value != null) element.setAttribute(name, printable(String(value)));
  }
  const present = children.flat().filter((child) => child != null && child !== false);
  element.append(...present.map((child) => (child instanceof Node ? child : printable(String(child)))));
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Lets a long name wrap at its dots. */
const breakable = (name) => html("span", {}, name.split(/(?<=\.)/).flatMap((part) => [part, html("wbr")]));

const formatCount = new Intl.NumberFormat("en").format;

function formatFigure(value) {
  if (value === null) return "not finite";
  const size = Math.abs(value);
  if (size === 0 || (size >= 0.001 && size < 10000)) return String(Number(value.toPrecision(3)));
  return value.toExponential(2).replace(/\.?0+e/, "e");
}

function formatBytes(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), units.length - 1);
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${units[power]}`;
}

const range = (length) => Array.from({ length }, (_, index) => index);

/** Cuts a list into at most `most` runs of neighbours. */
function runsOf(items, most) {
  const size = Math.max(1, Math.ceil(items.length / most));
  return range(Math.ceil(items.length / size)).map((run) => items.slice(run * size, (run + 1) * size));
}

const ARROW_STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };

/** Makes the marks of a figure one stop of the Tab key. Arrows move among them, and Enter or Space picks one. */
function reachByKeyboard(marks, labelOf) {
  const focus = (mark) => {
    marks.forEach((other) => (other.tabIndex = other === mark ? 0 : -1));
    mark.focus();
  };
  const first = marks.find((mark) => mark.classList.contains("fail")) ?? marks[0];
  marks.forEach((mark, at) => {
    fill(mark, { role: "button", "aria-label": labelOf(mark), tabindex: mark === first ? 0 : -1 }, []);
    mark.onkeydown = (event) => {
      const step = ARROW_STEPS[event.key];
      const isInColumn = (other) => !["ArrowUp", "ArrowDown"].includes(event.key) || other.cellIndex === mark.cellIndex;
      if (step) focus((step > 0 ? marks.slice(at + 1) : marks.slice(0, at).reverse()).find(isInColumn) ?? mark);
      else if (event.key === "Home" || event.key === "End") focus(marks.at(event.key === "Home" ? 0 : -1));
      else if (event.key === "Enter" || event.key === " ") mark.onclick();
      else return;
      event.preventDefault();
    };
  });
}
