"""The builder of HTML pages. It is internal, and knows no result: each supplies its section."""

from gradkeel.report._pages import Reportable as Reportable
from gradkeel.report._pages import ReportableResult as ReportableResult
from gradkeel.report._pages import Section as Section
from gradkeel.report._pages import write_report as write_report

__all__: list[str] = []
