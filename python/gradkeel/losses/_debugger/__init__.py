"""The loss debugger. Pickles of the first release look for its class here."""

from gradkeel.losses._debugger.debugger import LossDebugger as LossDebugger
