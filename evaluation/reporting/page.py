"""A report as one self-contained HTML file, with no scripts and no external resources.

>>> page = Page("Two clients")
>>> page.add_table(["client", "EER"], [["north", "0.5%"]])
>>> page.add_chart("Loss", [Series("north", [1, 2], [3.1, 2.4])], Axis("round"), Axis("loss"))
>>> "north" in page.render_html()
True
"""

import base64
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import cv2
import jinja2

from fvedge.evaluation.reporting.charts import Axis, Series, get_series_color, render_chart
from fvedge.runtime.utils.arrays import Array
from fvedge.runtime.utils.files import write_atomically


class Page:
    """A sequence of content blocks, rendered in insertion order. All text is HTML-escaped.

    Args:
        title: The document title and top-level heading.
    """

    def __init__(self, title: str) -> None:
        self.title = title
        self._blocks: list[dict[str, Any]] = []

    def add_heading(self, text: str) -> None:
        """Append a section heading.

        Args:
            text: The heading.
        """
        self._blocks.append({"kind": "heading", "text": text})

    def add_paragraph(self, text: str, warning: bool = False) -> None:
        """Append a paragraph.

        Args:
            text: The paragraph.
            warning: Highlight the paragraph.
        """
        self._blocks.append({"kind": "paragraph", "text": text, "warning": warning})

    def add_table(self, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Append a table.

        Args:
            columns: The column headers.
            rows: The cells, which are converted with `str`.
        """
        self._blocks.append({"kind": "table", "columns": columns, "rows": list(rows)})

    def add_chart(self, title: str, series_list: Sequence[Series], x_axis: Axis, y_axis: Axis) -> None:
        """Append a chart. Consecutive charts are laid out side by side.

        Args:
            title: The chart title.
            series_list: The data.
            x_axis: The horizontal axis.
            y_axis: The vertical axis.

        Raises:
            MissingDependencyError: Matplotlib is not installed.
        """
        legend = [(series.label, get_series_color(index)) for index, series in enumerate(series_list) if series.label]
        svg = render_chart(series_list, x_axis, y_axis)
        self._blocks.append({"kind": "chart", "title": title, "svg": svg, "legend": legend})

    def add_images(self, images: Iterable[Array], caption: str) -> None:
        """Append a row of images, embedded as PNG.

        Args:
            images: uint8 images, grayscale (height, width) or BGR (height, width, 3).
            caption: Text shown below the row.
        """
        encoded_images = [base64.b64encode(cv2.imencode(".png", image)[1].tobytes()).decode() for image in images]
        self._blocks.append({"kind": "images", "images": encoded_images, "caption": caption})

    def render_html(self) -> str:
        """Render the page.

        Returns:
            The complete HTML document.
        """
        loader = jinja2.FileSystemLoader(Path(__file__).parent / "assets")
        environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
        return environment.get_template("page.html").render(title=self.title, blocks=self._blocks)

    def write_html(self, path: Path) -> None:
        """Write the page atomically. A page with images gets mode 0600, because they may be biometric data.

        Args:
            path: The file to create or overwrite.

        Raises:
            OSError: The file cannot be written.
        """
        has_images = any(block["kind"] == "images" for block in self._blocks)
        write_atomically(path, self.render_html().encode(errors="replace"), 0o600 if has_images else 0o644)
