({ least, isDark }) => {
  const faults = new Set();
  const note = (fault, element) => faults.add(`${fault}: <${element.tagName}> ${element.textContent.trim().slice(0, 40)}`);
  // As WCAG 2 defines it.
  const luminance = (colour) => {
    const linear = colour.match(/[\d.]+/g).map((it) => (it <= 10 ? it / 3294.6 : ((it / 255 + 0.055) / 1.055) ** 2.4));
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2];
  };
  const behind = (element) => {
    const colour = element ? getComputedStyle(element).backgroundColor : "rgb(255, 255, 255)";
    return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : luminance(colour);
  };
  const contrast = (colour, element) => {
    const both = [luminance(colour) + 0.05, behind(element) + 0.05];
    return Math.max(...both) / Math.min(...both);
  };

  if (behind(document.body) < 0.5 !== isDark) note("wrong theme", document.body);
  for (const box of document.querySelectorAll("html, .panel, .card, .fit, .legend")) {
    if (box.scrollWidth > box.clientWidth) note("clipped", box);
  }
  // One token of each shade stands for the rest.
  const tokens = new Map([...document.querySelectorAll(".passage span")].map((it) => [it.className, it]));
  for (const element of [...document.querySelectorAll("body *:not(.passage *)"), ...tokens.values()]) {
    const hasText = [...element.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
    if (!hasText || !element.checkVisibility() || element.matches("svg :not(text, tspan)")) continue;
    const style = getComputedStyle(element), chart = element.closest("svg");
    if (parseFloat(style.fontSize) * (chart?.getScreenCTM().a ?? 1) < least) note("too small", element);
    if (contrast(chart ? style.fill : style.color, element) < 4.5) note("too faint", element);
    if (chart) {
      const [text, edges] = [element, chart].map((it) => it.getBoundingClientRect());
      if (text.left < edges.left - 2 || text.right > edges.right + 2) note("clipped", element);
    }
  }
  for (const mark of document.querySelectorAll("svg g[clip-path] use")) {
    if (contrast(getComputedStyle(mark).stroke, mark) < 3) note("a point is too faint", mark.closest("figure"));
  }
  return [...faults].slice(0, 8);
}
