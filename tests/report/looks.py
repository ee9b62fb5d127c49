"""The widths and themes in which every page must be readable."""

from dataclasses import dataclass
from pathlib import Path

_SCRIPT = Path(__file__).with_name("looks.js").read_text("utf-8")


@dataclass(frozen=True)
class Look:
    width: int
    media: str = "screen"
    theme: str = "light"

    def apply(self, page):
        page.set_viewport_size({"width": self.width, "height": 800})
        page.emulate_media(media=self.media, color_scheme=self.theme)


LOOKS = {
    "phone": Look(320),
    "small tablet": Look(660),
    "tablet": Look(820),
    "desktop": Look(1100),
    "dark": Look(1100, theme="dark"),
    # A4 less its margins, from a browser whose theme is dark.
    "print": Look(688, "print", "dark"),
}


def find_faults(page, look):
    """What is clipped, too small, too faint or in the wrong theme, in words."""
    look.apply(page)
    is_print = look.media == "print"
    # In CSS pixels: 7 pt on paper. Charts shrink with a phone's screen, where one can zoom.
    least = 7 * 96 / 72 if is_print else 8
    return page.evaluate(_SCRIPT, {"least": least, "isDark": look.theme == "dark" and not is_print})
