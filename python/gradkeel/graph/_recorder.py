"""Turning intercepted operators into nodes."""

import time
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from gradkeel._tensors import overlaps_itself
from gradkeel._tracing import (
    Call,
    Journal,
    Locator,
    Site,
    identity_of,
    place_of,
    reachable_tensors,
    saves_its_result,
)
from gradkeel.graph._costs import Cost, cost_of, distinct_bytes, traffic_of
from gradkeel.graph._nodes import Value
from gradkeel.graph._packed import Packed, packed_in
from gradkeel.graph._storages import Life, Storages, describe
from gradkeel.graph._traits import Variables, traits_of

Fields = dict[str, Any]


class Recorder:
    def __init__(self, locator: Locator, journal: Journal, is_timed: bool) -> None:
        self.nodes: list[Fields] = []
        self.storages = Storages(self.nodes.__len__)
        self._locator, self._journal, self._is_timed = locator, journal, is_timed
        self.variables = Variables()
        self._previous: tuple[object, Fields] | None = None
        self._expressions: dict[object, int] = {}
        self._host_reads: dict[object, list[Fields]] = defaultdict(list)
        self._accumulations: list[Fields] = []
        self._opaque: list[tuple[Fields, str, list[int]]] = []
        self._after_forward: list[Life] = []
        self._forward_nodes: int | None = None
        self._loss: Life | None = None
        self._autograd_nodes: dict[int | None, int | None] = {}

    def run(self, call: Call) -> Any:
        operator = call.operator
        if operator.namespace in ("prim", "profiler"):
            return call.run()
        site = self._locator.locate(call)
        if operator.name == "detach":  # Autograd does this to all that it saves.
            self._pass_through(call.inputs[0], result := call.run())
            return result

        # torch.tensor() makes its result outside, and then shows it here.
        inputs = (
            []
            if operator.name == "lift_fresh" and not self.storages.get(call.inputs[0])
            else call.inputs
        )
        node = self._begin(operator.name, site, inputs)
        expression = self._expression(call, inputs)
        result, seconds = self._timed(call)

        results = call.results(result)
        node["needs"] += [
            x.writer for x in map(self.storages.get, results) if x and x.writer is not None
        ]
        packed = self._read_packed(node, call)
        cost, traffic = cost_of(call, result, packed), traffic_of(call, results, packed)
        self._describe(node, cost, results, traffic, seconds)
        node["traits"] = traits_of(call, site, results, node["type"], bool(inputs))
        node["expression"] = expression
        if operator.is_view or operator.only_aliases:
            node["parameters"] = 0
        self._note_results(node, call, results, expression)
        self._note_patterns(node, call, site)
        if self.variables.may_enter(call):
            node["traits"].add("source")
        if "host_read" in node["traits"] and type(result) in (int, float):
            self.variables.add([result])
        self.nodes.append(node)
        return result

    def read_on_host(self, op: str, tensor: Tensor) -> None:
        node = self._begin(op, self._locator.here(op), [tensor])
        self._describe(node, Cost("control_flow", 0, 0), [], distinct_bytes(tensor), None)
        node["traits"] = {"host_read", "effect"}
        self.variables.add_unknown()
        self._host_reads[self._locator.whole_stack()].append(node)
        self.nodes.append(node)

    def end_forward(self, output: object, loss: Tensor | None, model: nn.Module) -> None:
        self.storages.mark([output, loss], "output")
        saved = [x for x in reachable_tensors(output) if saves_its_result(x)]
        self.storages.mark(saved, "saved")
        self.storages.mark_constants(model)
        self._after_forward = self.storages.alive()
        self._loss = None if loss is None else self.storages.get(loss)
        self._forward_nodes = len(self.nodes)

    def end_pass(self, leaves: list[Tensor]) -> None:
        """Call once the outputs, and with them autograd's graph, have been dropped."""
        self.storages.close()
        for leaf in leaves:
            life = None if leaf.grad is None else self.storages.get(leaf.grad)
            if life and life.birth is not None:
                owner = self.storages.resident(leaf)
                life.name, life.kind, life.module = f"{owner.name}.grad", "gradient", owner.module
        forward_nodes = self._forward_nodes or 0
        for life in self._after_forward:
            if life.death is None:
                life.traits.add("kept")
                continue
            if len(self.nodes) > forward_nodes:
                is_saved = life.death >= forward_nodes and life is not self._loss
            else:
                is_saved, life.death = torch.is_grad_enabled() and "output" not in life.traits, None
            if is_saved:
                life.traits.add("saved")

    def finish(self) -> tuple[list[Fields], list[Value]]:
        for reads in self._host_reads.values():
            for node in reads if len(reads) > 1 else ():
                node["traits"].add("in_loop")
        for node in self._accumulations:
            _accumulate_in_place(node)
        for node, function, needs in self._opaque:
            # No operator filled this memory, so a kernel that cannot be seen from here did.
            if all(life.writer == life.birth and life.bytes for life in node["writes"]):
                node |= {"op": function, "type": "custom", "flops": None, "matmul_flops": None}
                node |= {"traffic": None, "time": None, "needs": node["needs"] + needs}
        lives = [life for life in self.storages.lives if not life.stands_for]
        indices = {life: index for index, life in enumerate(lives)}
        for node in self.nodes:
            node["dependencies"] = [self.nodes[need]["id"] for need in node.pop("needs")]
            node["traits"] = tuple(sorted(node["traits"]))
            for key in ("reads", "writes"):
                node[key] = tuple(dict.fromkeys(indices[x.stands_for or x] for x in node[key]))
        return self.nodes, [life.value() for life in lives]

    def _begin(self, op: str, site: Site, inputs: list[Tensor]) -> Fields:
        lives = [self.storages.resident(tensor) for tensor in inputs]
        pairs = list(zip(inputs, lives, strict=True))
        file, line = site.line or (None, None)
        is_backward = site.is_backward or site.is_recomputed or self._forward_nodes is not None
        return {
            "op": op,
            "needs": [need for pair in pairs for need in _makers(*pair)],
            "reads": lives,
            "writes": [],
            "input_shapes": tuple(describe(tensor)[0] for tensor in inputs),
            "parameters": sum(x.numel() for x, life in pairs if life.kind == "parameter"),
            "module": site.module,
            "phase": "backward" if is_backward else "forward",
            "file": file,
            "line": line,
        }

    def _read_packed(self, node: Fields, call: Call) -> list[Packed]:
        """Count the packed weights among a call's arguments as parameters that it reads."""
        found = []
        for packed in packed_in(call.args):
            name = f"parameter {len(self.storages.lives)}"
            contents, life = self.storages.packed(packed, name, node["module"])
            node["reads"].append(life)
            node["parameters"] += contents.parameters
            found.append(contents)
        return found

    def _describe(
        self, node: Fields, cost: Cost, results: list[Tensor], traffic: int, seconds: float | None
    ) -> None:
        node |= cost._asdict() | {"id": f"{node['op']}_{len(self.nodes)}", "bytes": 0}
        node["shape"], node["dtype"] = describe(results[0]) if results else (None, None)
        node["traffic"], node["time"] = traffic, seconds

    def _timed(self, call: Call) -> tuple[Any, float | None]:
        if not self._is_timed:
            return self._journal.run(call), None
        self._journal.prepare(call)
        _wait_for(call.inputs)
        start = time.perf_counter()
        result = call.run()
        seconds = time.perf_counter() - start
        if _wait_for(call.results(result)):
            seconds = time.perf_counter() - start
        self._journal.note(call, result)
        return result, seconds

    def _note_results(
        self, node: Fields, call: Call, results: list[Tensor], expression: int | None
    ) -> None:
        position = len(self.nodes)
        kind = "temporary" if node["phase"] == "backward" else "activation"
        # BLAS cannot read an expanded matrix, such as the gradient of a sum.
        for index, matrix in enumerate(call.inputs[-2:] if node["op"] in ("mm", "addmm") else ()):
            if matrix.layout == torch.strided and overlaps_itself(matrix):
                name = f"{node['id']}.copy{index}"
                self.storages.note_hidden_copy(matrix, name, kind, node["module"])
        written = set() if call.operator.changes_layout else set(map(id, call.written))
        for index, tensor in enumerate(results):
            life = self.storages.get(tensor)
            if life is None and "view" in node["traits"] and tensor.layout == torch.strided:
                life = self.storages.share(tensor, call.inputs[0])
            if life is None:
                name = node["id"] + (f".{index}" if index else "")
                life = self.storages.born(tensor, name, kind, node["module"])
                life.content = object() if expression is None else (expression, index)
                node["bytes"] += life.bytes
            elif id(tensor) in written:
                self.storages.rewritten(tensor).content = object()
            else:
                life.views[identity_of(tensor)] = position
                if call.written:
                    self.storages.rewritten(tensor)
                continue
            life.writer = position
            node["writes"].append(life)

    def _note_patterns(self, node: Fields, call: Call, site: Site) -> None:
        if "host_read" in node["traits"]:
            self._host_reads[self._locator.whole_stack()].append(node)
        # One of torch's functions may call several operators. A loop calls the same one again.
        if "view" not in node["traits"] and site.instruction and not site.is_backward:
            instruction, previous = self._previous or (None, node)
            if instruction == site.instruction and previous["op"] != node["op"]:
                previous["traits"].add("in_layer")
                node["traits"].add("in_layer")
            self._previous = site.instruction, node
        self._autograd_nodes[len(self.nodes)] = site.node
        if site.is_backward and call.operator.exact_name == "add" and len(call.inputs) == 2:
            total, life = call.inputs[0], node["reads"][0]
            is_from_elsewhere = self._autograd_nodes.get(life.writer) not in (None, site.node)
            if is_from_elsewhere and total._base is None and not torch.is_grad_enabled():
                self._accumulations.append(node)
        if "empty" in call.operator.name and (given := self._locator.function_inputs()) is not None:
            needs = [need for x in given for need in _makers(x, self.storages.resident(x))]
            self._opaque.append((node, site.op, needs))

    def _pass_through(self, source: Tensor, alias: Tensor) -> None:
        if life := self.storages.get(source):
            life.views.pop(identity_of(alias), None)
            if (maker := life.views.get(identity_of(source))) is not None:
                life.views[identity_of(alias)] = maker

    def _expression(self, call: Call, inputs: list[Tensor]) -> int | None:
        operator = call.operator
        if (
            not inputs
            or call.written
            or call.is_random
            or operator.is_view
            or operator.namespace != "aten"
            or packed_in(call.args)
        ):
            return None
        if "empty" in operator.name or any(
            x.layout != torch.strided or x.is_nested for x in inputs
        ):
            return None

        def key(value: Any) -> object:
            if isinstance(value, Tensor):
                return self.storages.resident(value).content, place_of(value)
            return tuple(map(key, value)) if isinstance(value, list | tuple) else repr(value)

        whole = operator.function, key(call.args), key(list(call.kwargs.items()))
        return self._expressions.setdefault(whole, len(self._expressions))


def _makers(tensor: Tensor, life: Life) -> list[int]:
    """Return the nodes that made this view and that wrote it since, or else its last writer."""
    view = life.views.get(identity_of(tensor))
    is_written_since = life.writer is not None and (view is None or life.writer > view)
    return [need for need in (view, life.writer if is_written_since else None) if need is not None]


def _accumulate_in_place(node: Fields) -> None:
    """Autograd adds a gradient into a sum that nothing else holds, except under a dispatch mode."""
    total, (result,) = node["reads"][0], node["writes"]
    total = total.stands_for or total
    if total.death == result.birth and total.bytes == result.bytes:
        total.death, total.kind, total.traits = result.death, result.kind, result.traits
        if result.kind == "gradient":
            total.name, total.module = result.name, result.module
        result.stands_for, node["bytes"] = total, 0


def _wait_for(tensors: list[Tensor]) -> bool:
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    for device in devices:
        torch.accelerator.synchronize(device)
    return bool(devices)
