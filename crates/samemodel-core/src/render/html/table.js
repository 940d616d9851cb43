// The table. It holds one page of rows at a time, and keeps each order that it has sorted.

const PAGE_ROWS = 50;

/** Pads numbers, so that plain string order puts layer 2 before layer 10. */
const naturalKey = (text) => text.replace(/\d+/g, (digits) => digits.padStart(12, "0"));

/** A key may be a list, in which each item breaks the ties of those before. */
function compareKeys(a, b) {
  if (!Array.isArray(a)) return (a > b) - (a < b);
  return a.reduce((order, item, at) => order || compareKeys(item, b[at]), 0);
}

/** Rows without a key come last in both directions. */
function sortRows(rows, keyOf, direction) {
  const keyed = rows.map((row) => ({ row, key: keyOf(row) }));
  const known = keyed.filter(({ key }) => key !== undefined);
  known.sort((a, b) => direction * compareKeys(a.key, b.key));
  return known.concat(keyed.filter(({ key }) => key === undefined)).map(({ row }) => row);
}

/**
 * A column has a `title`, a `kind` (its style class), a `key` to sort by and the `lines` of text that a row shows, of which
 * `draw` may decorate the first. One with no key in any row is left out. Each row is in one group, which has a filter button.
 */
class Table {
  #section = select("#table");
  #search = this.#section.querySelector("input");
  #orders = new Map();
  #texts;
  #matches = [];
  #page = 0;

  constructor({ rows, columns, groupOf, sortedBy }) {
    Object.assign(this, { rows, groupOf });
    this.columns = columns.filter((column) => rows.some((row) => column.key(row) !== undefined));
    this.sorting = { column: this.columns.find((column) => column.title === sortedBy), direction: 1 };
    this.everything = { label: `all ${formatCount(rows.length)}` };
    const groups = [...Map.groupBy(this.#sorted(), groupOf)].map(([group, members]) => ({
      label: `${group} ${formatCount(members.length)}`,
      admits: (row) => groupOf(row) === group,
    }));
    this.filters = [this.everything, ...groups];
    this.filter = this.everything;

    this.#search.oninput = () => this.#update();
    select("#previous").onclick = () => this.#turn(-1);
    select("#next").onclick = () => this.#turn(1);
    this.#section.hidden = false;
    this.#drawHead();
    this.#choose(this.everything);
  }

  /** Narrows the table to these rows and brings it into view. */
  show(label, rows) {
    const picked = new Set(rows);
    this.#search.value = "";
    this.#choose({ label, admits: (row) => picked.has(row) });
    this.#section.querySelector("[aria-pressed=true]").focus({ preventScroll: true });
    this.#section.scrollIntoView();
  }

  #sorted() {
    const { column, direction } = this.sorting;
    if (!column) return this.rows;
    const order = `${direction} ${column.title}`;
    if (!this.#orders.has(order)) this.#orders.set(order, sortRows(this.rows, column.key, direction));
    return this.#orders.get(order);
  }

  #drawHead() {
    const heads = this.columns.map((column) => {
      const head = html("th", { class: column.kind, scope: "col" });
      const mark = () => (head.ariaSort = this.sorting.direction > 0 ? "ascending" : "descending");
      const onclick = () => {
        const first = column.kind === "number" ? -1 : 1;
        this.sorting = { column, direction: this.sorting.column === column ? -this.sorting.direction : first };
        heads.forEach((other) => (other.ariaSort = null));
        mark();
        this.#update();
      };
      if (this.sorting.column === column) mark();
      return fill(head, {}, [html("button", { onclick }, column.title)]);
    });
    this.#section.querySelector("thead").append(html("tr", {}, heads));
  }

  #choose(chosen) {
    this.filter = chosen;
    const bar = this.#section.querySelector(".filters");
    const hadFocus = bar.contains(document.activeElement);
    const buttons = [...new Set([...this.filters, chosen])].map((filter) =>
      html("button", { "aria-pressed": filter === chosen, onclick: () => this.#choose(filter) }, filter.label),
    );
    bar.replaceChildren(...buttons);
    if (hadFocus) bar.querySelector("[aria-pressed=true]").focus();
    this.#update();
  }

  #update() {
    const words = this.#search.value.toLowerCase().split(/\s+/).filter(Boolean);
    this.#matches = this.filter.admits ? this.#sorted().filter(this.filter.admits) : this.#sorted();
    if (words.length > 0) {
      const textOf = (row) => printable(this.columns.flatMap(({ lines }) => lines(row).filter(Boolean)).join(" "));
      this.#texts ??= new Map(this.rows.map((row) => [row, textOf(row).toLowerCase()]));
      this.#matches = this.#matches.filter((row) => words.every((word) => this.#texts.get(row).includes(word)));
    }
    this.#page = 0;
    this.#drawPage();
  }

  #turn(pages) {
    this.#page += pages;
    this.#drawPage();
    this.#section.scrollIntoView();
  }

  #drawPage() {
    const start = this.#page * PAGE_ROWS;
    const shown = this.#matches.slice(start, start + PAGE_ROWS);
    const drawCell = (row, { title, kind, lines, draw = (text) => text }) => {
      const [first, ...more] = lines(row);
      const details = more.filter(Boolean).map((line) => html("small", {}, line));
      return html("td", { class: kind, "data-title": title }, first ? draw(first, row) : null, details);
    };
    const drawRow = (row) => html("tr", {}, this.columns.map((column) => drawCell(row, column)));
    this.#section.querySelector("tbody").replaceChildren(...shown.map(drawRow));

    const [end, total] = [start + shown.length, this.#matches.length];
    const place = `${formatCount(start + 1)}–${formatCount(end)} of ${formatCount(total)}`;
    this.#section.querySelector("[role=status]").textContent = total > 0 ? place : "Nothing matches.";
    select(".pager").hidden = total <= PAGE_ROWS;
    select("#previous").disabled = start === 0;
    select("#next").disabled = end === total;
  }
}
