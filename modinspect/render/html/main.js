// Start every sheet, and the controls that belong to the whole page.

const articles = [...document.querySelectorAll("article")];

for (const article of articles) {
  const data = JSON.parse(article.querySelector("script").textContent);
  if (data.changes) drawTables(article.querySelector(".tables"), changeTables(data));
  else if (article.querySelector(".explorer")) new Explorer(article, data);
}

for (const button of document.querySelectorAll("[data-sheet]")) {
  button.onclick = () => articles[button.dataset.sheet].scrollIntoView();
}

document.getElementById("theme").onclick = () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme
    ? style.colorScheme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
};

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input")) return;
  const box = (event.target.closest("article") ?? document).querySelector("input");
  if (!box) return;
  event.preventDefault();
  box.select();
  box.focus();
});
