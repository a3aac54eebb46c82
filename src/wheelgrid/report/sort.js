// A click on a column's heading sorts its table: figures by how much they grew, and all else by its text.
for (const button of document.querySelectorAll(".sortable thead button")) {
  const heading = button.parentElement, body = heading.closest("table").tBodies[0];
  const key = (row) => {
    const cell = row.cells[heading.cellIndex], figure = cell.querySelector("data");
    return figure ? Number(figure.value) : cell.textContent;
  };
  button.addEventListener("click", () => {
    const isFigure = typeof key(body.rows[0]) === "number";
    const falling = heading.ariaSort ? heading.ariaSort === "ascending" : isFigure;
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = falling ? "descending" : "ascending";
    const order = (a, b) => (isFigure ? key(a) - key(b) : key(a).localeCompare(key(b), "en", { numeric: true }));
    body.append(...[...body.rows].sort((a, b) => (falling ? order(b, a) : order(a, b))));
  });
}
