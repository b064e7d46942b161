"""The internal builder of HTML pages. Each result type supplies its own section."""

from gradkeel.report._pages import Reportable as Reportable
from gradkeel.report._pages import ReportableResult as ReportableResult
from gradkeel.report._pages import Section as Section
from gradkeel.report._pages import write_report as write_report

__all__: list[str] = []
