// Sortable tables, overflow indicators, and collapsible sections that expand for printing.
{
  const sortTable = (table, header) => {
    const isText = !table.querySelector(`td:nth-child(${header.cellIndex + 1})[data-value]`);
    const previousOrder = header.getAttribute("aria-sort");
    const ascending = previousOrder ? previousOrder === "descending" : isText;
    for (const cell of header.parentElement.cells) cell.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", ascending ? "ascending" : "descending");

    const compare = isText ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
    const keyedRows = [...table.tBodies[0].rows].map((row) => {
      const cell = row.cells[header.cellIndex];
      return { row, key: isText ? cell.textContent : (cell.dataset.value ?? null) };
    });
    keyedRows.sort(({ key: a }, { key: b }) => {
      if (a === null || b === null) return (a === null) - (b === null); // empty cells sort last
      return ascending ? compare(a, b) : compare(b, a);
    });
    table.tBodies[0].replaceChildren();
    for (const { row } of keyedRows) table.tBodies[0].append(row);
  };

  for (const header of document.querySelectorAll("table.sortable th")) {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    header.append(button);
    header.addEventListener("click", () => sortTable(header.closest("table"), header));
  }

  // Fade the right edge of an overflowing table, because phones show no scrollbar.
  for (const container of document.querySelectorAll(".scroll")) {
    const updateOverflowFade = () => container.classList.toggle("overflowing", container.scrollWidth - container.clientWidth - container.scrollLeft > 2);
    container.addEventListener("scroll", updateOverflowFade);
    new ResizeObserver(updateOverflowFade).observe(container);
  }

  let expandedDetails = [];
  addEventListener("beforeprint", () => {
    expandedDetails = [...document.querySelectorAll("details.printed:not([open])")];
    for (const details of expandedDetails) details.open = true;
  });
  addEventListener("afterprint", () => {
    for (const details of expandedDetails) details.open = false;
  });
}
