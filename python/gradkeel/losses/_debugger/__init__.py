"""The loss debugger. Pickles from the first release import LossDebugger from this module."""

from gradkeel.losses._debugger.debugger import LossDebugger as LossDebugger
