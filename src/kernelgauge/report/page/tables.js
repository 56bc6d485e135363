// A table that sorts by any column, and holds only one page of its rows at a time.
//
// A column has a `key` and a `title`, and perhaps `show(value, row)`, `help`, `isNumber` and
// `className`. One that is `optional` is left out where no row has a value for it.

const collator = new Intl.Collator("en", { numeric: true });

class Table {
  constructor(home, pageSize, whenEmpty) {
    Object.assign(this, { home, pageSize, whenEmpty });
  }

  // The order is a column's key, after a minus if it descends. The address keeps it.
  get sortKey() {
    return this.home.dataset.order?.replace(/^-/, "");
  }

  get descending() {
    return this.home.dataset.order?.startsWith("-");
  }

  show(columns, rows) {
    const isUsed = ({ key, optional }) => !optional || rows.some((row) => row[key] || (key === "own_share" && row[key] === 0));
    Object.assign(this, { columns: columns.filter(isUsed), rows });
    this.sort();
  }

  sort() {
    const column = this.columns.find(({ key }) => key === this.sortKey);
    const sign = this.descending ? -1 : 1;
    const order = column?.isNumber ? (a, b) => a - b : collator.compare;
    const compare = ({ [column?.key]: a }, { [column?.key]: b }) =>
      a == null || b == null ? (a == null) - (b == null) : sign * order(a, b);
    this.sorted = column ? [...this.rows].sort(compare) : this.rows;
    this.draw(0);
  }

  draw(start, focused = null) {
    if (!this.rows.length) {
      this.home.replaceChildren(element("p", { className: "quiet" }, this.whenEmpty));
      return;
    }
    const rows = this.sorted.slice(start, start + this.pageSize);
    const lines = rows.map((row) => element("tr", {}, ...this.columns.map((column) => cell(column, row))));
    const head = element("tr", {}, ...this.columns.map((column) => this.header(column)));
    const table = element("table", {}, element("thead", {}, head), element("tbody", {}, ...lines));
    this.home.replaceChildren(element("div", { className: "scroll" }, table));
    if (this.rows.length > this.pageSize) this.home.append(this.pager(start, rows.length));
    this.focus(focused);
  }

  // Drawing replaces the button that was pressed, and the keyboard should stay on it.
  focus(name) {
    [...this.home.querySelectorAll("button")].find((button) => button.name === name)?.focus();
  }

  header({ key, title, help = "", isNumber, className }) {
    const onclick = () => {
      const descends = this.sortKey === key ? !this.descending : isNumber && className !== "name";
      this.home.dataset.order = descends ? `-${key}` : key;
      remember(false);
      this.sort();
      this.focus(key);
    };
    const button = element("button", { type: "button", name: key, title: help, onclick }, title);
    const made = element("th", { scope: "col", className: className ?? (isNumber ? "number" : "") }, button);
    if (this.sortKey === key) made.setAttribute("aria-sort", this.descending ? "descending" : "ascending");
    return made;
  }

  pager(start, shown) {
    const turn = (name, to, disabled) =>
      element("button", { type: "button", name, disabled, onclick: () => this.draw(to, name) }, name);
    return element(
      "div",
      { className: "controls pager quiet" },
      `${count(start + 1)}–${count(start + shown)} of ${count(this.rows.length)}`,
      turn("Previous", start - this.pageSize, !start),
      turn("Next", start + this.pageSize, start + shown === this.rows.length),
    );
  }
}

function cell({ key, show = String, isNumber, className }, row) {
  const content = row[key] == null ? "–" : show(row[key], row);
  const title = typeof content === "string" && content.length > 30 ? content : "";
  return element("td", { className: className ?? (isNumber ? "number" : ""), title }, content);
}

const numbers = (key, title, show, help = "") => ({ key, title, show, help, isNumber: true });
