// The sheet of a comparison.

function startDiff(article, { tables: views, points }) {
  const tables = drawTables(article.querySelector(".tables"), views.map((view) => viewTable(view)));
  const box = article.querySelector("input");
  box.oninput = () => tables.forEach((table) => table.search(box.value.trim().toLowerCase()));
  box.closest(".search").hidden = !tables.length;
  if (points.every(({ value, marked }) => value === 0 && !marked)) return;
  const plot = new Plot("Relative difference, call by call", points, { zero: "equal", none: "unlike" });
  plot.onpick = ({ query }) => {
    box.value = query;
    box.oninput();
  };
  article.querySelector(".plots").append(plot.element);
}
