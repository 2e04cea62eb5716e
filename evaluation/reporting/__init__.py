"""Self-contained HTML reports. Charts require Matplotlib, which the `report` extra installs."""

from fvedge.evaluation.reporting.charts import Axis, Series, check_report_dependencies
from fvedge.evaluation.reporting.page import Page

__all__ = ["Axis", "Page", "Series", "check_report_dependencies"]
