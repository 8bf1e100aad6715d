"use strict";
// The page is whole without this. Text from the run only ever goes into textContent.

for (const slider of document.querySelectorAll(".slider")) {
  const input = slider.querySelector("input");
  const grids = slider.querySelectorAll("img");
  input.addEventListener("input", () => {
    grids.forEach((grid, index) => (grid.hidden = index !== input.valueAsNumber));
    slider.querySelector("output").textContent = grids[input.valueAsNumber].dataset.step;
  });
}

for (const chart of document.querySelectorAll(".chart")) {
  const plot = chart.querySelector(".plot");
  const cursor = plot.querySelector(".cursor");
  const reading = chart.querySelector(".reading");
  const unit = plot.querySelector(".unit").textContent.split(" ")[0];
  const lines = [...plot.querySelectorAll(".series")].map((series) => ({
    label: series.dataset.label,
    places: [...series.querySelector("polyline").points].map((point) => point.x),
    readings: series.dataset.readings.split(" ").map((pair) => pair.split(",").map(Number)),
  }));
  plot.addEventListener("pointermove", (event) => {
    const x = new DOMPoint(event.clientX, event.clientY).matrixTransform(plot.getScreenCTM().inverse()).x;
    cursor.setAttribute("d", `M${x} 0v${plot.viewBox.baseVal.height * 0.85}`);
    reading.textContent = lines
      .map(({ label, places, readings }) => {
        const distances = places.map((place) => Math.abs(place - x));
        const [at, value] = readings[distances.indexOf(Math.min(...distances))];
        return `${label ? label + ": " : ""}${value} (${unit} ${at.toLocaleString("en")})`;
      })
      .join("\n");
  });
  plot.addEventListener("pointerleave", () => {
    cursor.removeAttribute("d");
    reading.textContent = "";
  });
}

for (const classes of document.querySelectorAll(".classes")) {
  const body = classes.querySelector("tbody");
  const rows = [...body.rows];
  const headings = classes.querySelectorAll("th");
  const collator = new Intl.Collator("en", { numeric: true });
  classes.querySelector("input").addEventListener("input", (event) => {
    const wanted = event.target.value.toLowerCase();
    for (const row of rows) row.hidden = !row.cells[0].textContent.toLowerCase().includes(wanted);
  });
  classes.querySelectorAll("th button").forEach((button, column) => {
    button.addEventListener("click", () => {
      const sign = headings[column].getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headings.forEach((heading) => heading.removeAttribute("aria-sort"));
      headings[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const byName = (a, b) => sign * collator.compare(a.cells[0].textContent, b.cells[0].textContent);
      const byValue = (a, b) => {
        const [first, second] = [a, b].map((row) => Number(row.cells[column].dataset.value));
        return isNaN(first) - isNaN(second) || sign * (first - second); // a class without the score goes last
      };
      body.replaceChildren(...rows.sort(column ? byValue : byName));
    });
  });
}
