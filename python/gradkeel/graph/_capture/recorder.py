"""Turning intercepted operators into nodes."""

import time
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from gradkeel._compat.packed_weights import PackedWeights, packed_in
from gradkeel._compat.storages import is_view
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
from gradkeel.graph._capture.storages import Storage, StorageTracker, describe
from gradkeel.graph._capture.traits import DynamicScalars, traits_of
from gradkeel.graph._capture.workspaces import workspace_of
from gradkeel.graph._costs.formulas import Cost, cost_of, distinct_bytes, traffic_of
from gradkeel.graph._nodes import Fields, Kind, Value


class Recorder:
    def __init__(self, locator: Locator, journal: Journal, is_timed: bool) -> None:
        self.nodes: list[Fields] = []
        self.storages = StorageTracker(self.nodes.__len__)
        self._locator, self._journal, self._is_timed = locator, journal, is_timed
        self.scalars = DynamicScalars()
        self._previous: tuple[object, Fields] | None = None
        self._expressions: dict[object, int] = {}
        self._host_reads: dict[object, list[Fields]] = defaultdict(list)
        self._accumulations: list[Fields] = []
        self._hidden_kernels: list[tuple[Fields, str, list[int]]] = []
        self._after_forward: list[Storage] = []
        self._forward_nodes: int | None = None
        self._in_optimizer = False
        self._loss: Storage | None = None
        self._autograd_nodes: dict[int | None, int | None] = {}

    def run(self, call: Call) -> Any:
        operator = call.operator
        if operator.namespace in ("prim", "profiler"):
            return call.run()
        site = self._locator.locate(call)
        if operator.name == "detach":  # Autograd detaches every tensor that it saves.
            self._pass_through(call.inputs[0], result := call.run())
            return result

        # torch.tensor() builds its result outside the dispatcher, and then calls lift_fresh on it.
        is_new_constant = operator.name == "lift_fresh" and not self.storages.get(call.inputs[0])
        inputs = [] if is_new_constant else call.inputs
        node = self._begin(operator.name, site, inputs)
        expression = self._expression(call, inputs)
        result, seconds = self._timed(call)

        results = call.results(result)
        reused = filter(None, map(self.storages.get, results))
        node["needs"] += [storage.writer for storage in reused if storage.writer is not None]
        packed = self._read_packed(node, call)
        cost, traffic = cost_of(call, result, packed), traffic_of(call, results, packed)
        self._describe(node, cost, results, traffic, seconds)
        node["traits"] = traits_of(call, site, results, node["type"], bool(inputs))
        node["expression"] = expression
        if operator.is_view or operator.only_aliases:
            node["parameters"] = 0
        self._note_results(node, call, results, expression)
        self._note_patterns(node, call, site)
        if self.scalars.may_be_in(call):
            node["traits"].add("source")
        if "host_read" in node["traits"] and not self._in_optimizer:
            self._host_reads[self._locator.whole_stack()].append(node)
            self.scalars.add([result])
        self.nodes.append(node)
        return result

    def read_on_host(self, op: str, tensor: Tensor) -> None:
        node = self._begin(op, self._locator.here(op), [tensor])
        self._describe(node, Cost("control_flow", 0, 0), [], distinct_bytes(tensor), None)
        node["traits"] = {"host_read", "effect"}
        self.scalars.has_unknown = True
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

    def begin_optimizer(self) -> None:
        """Start the optimizer phase. A copy takes the step, so its writes need not be undone."""
        self._in_optimizer = True

    def add_kernel(self, op: str, reads: list[Tensor], writes: list[Tensor]) -> None:
        """Record work in place that has not gone through torch's dispatcher."""
        node = self._begin(op, Site(op), [*reads, *writes])
        traffic = sum(map(distinct_bytes, [*reads, *writes, *writes]))
        self._describe(node, Cost("custom", None, 0), [], traffic, None)
        node |= {"writes": list(map(self.storages.resident, writes)), "input_shapes": ()}
        self.nodes.append(node | {"traits": {"in_place", "effect"}})

    def end_pass(self, leaves: list[Tensor]) -> None:
        """Call once the outputs, and with them autograd's graph, have been dropped."""
        self.storages.close()
        for leaf in leaves:
            storage = None if leaf.grad is None else self.storages.get(leaf.grad)
            if storage and storage.birth is not None:
                owner = self.storages.resident(leaf)
                storage.name, storage.module = f"{owner.name}.grad", owner.module
                storage.kind = "gradient"
        forward_nodes = self._forward_nodes or 0
        for storage in self._after_forward:
            if storage.death is None:
                storage.traits.add("kept")
                continue
            if len(self.nodes) > forward_nodes:
                is_saved = storage.death >= forward_nodes and storage is not self._loss
            else:
                is_saved = torch.is_grad_enabled() and "output" not in storage.traits
                storage.death = None
            if is_saved:
                storage.traits.add("saved")

    def finish(self) -> tuple[list[Fields], list[Value]]:
        for reads in self._host_reads.values():
            for node in reads if len(reads) > 1 else ():
                node["traits"].add("in_loop")
        for node in self._accumulations:
            _accumulate_in_place(node)
        for node, function, needs in self._hidden_kernels:
            # No operator filled this memory, so a kernel that cannot be seen from here did.
            if all(storage.writer == storage.birth and storage.bytes for storage in node["writes"]):
                node |= {"op": function, "type": "custom", "flops": None, "matmul_flops": None}
                node |= {"traffic": None, "time": None, "needs": node["needs"] + needs}
        tracked = [storage for storage in self.storages.tracked if not storage.merged_into]
        indices = {storage: index for index, storage in enumerate(tracked)}
        for node in self.nodes:
            node["dependencies"] = [self.nodes[need]["id"] for need in node.pop("needs")]
            node["traits"] = tuple(sorted(node["traits"]))
            for key in ("reads", "writes"):
                node[key] = tuple(dict.fromkeys(indices[x.merged_into or x] for x in node[key]))
        return self.nodes, [storage.value() for storage in tracked]

    def _begin(self, op: str, site: Site, inputs: list[Tensor]) -> Fields:
        tracked = [self.storages.resident(tensor) for tensor in inputs]
        pairs = list(zip(inputs, tracked, strict=True))
        is_backward = site.is_backward or site.is_recomputed or self._forward_nodes is not None
        return {
            "op": op,
            "needs": [need for pair in pairs for need in _producers(*pair)],
            "reads": tracked,
            "writes": [],
            "input_shapes": tuple(describe(tensor)[0] for tensor in inputs),
            "parameters": sum(x.numel() for x, storage in pairs if storage.kind == "parameter"),
            "module": site.module,
            "phase": "optimizer"
            if self._in_optimizer
            else "backward"
            if is_backward
            else "forward",
            **_source_of(site),
        }

    def _read_packed(self, node: Fields, call: Call) -> list[PackedWeights]:
        """Count the packed weights among a call's arguments as parameters that it reads."""
        found = []
        for packed in packed_in(call.args):
            name = f"parameter {len(self.storages.tracked)}"
            contents, storage = self.storages.packed(packed, name, node["module"])
            node["reads"].append(storage)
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
            return call.run() if self._in_optimizer else self._journal.run(call), None
        if not self._in_optimizer:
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
        kind: Kind = "activation" if node["phase"] == "forward" else "temporary"
        for index, size in enumerate(workspace_of(call, results)):
            name = f"{node['id']}.workspace{index}"
            self.storages.note_workspace(size, name, kind, node["module"])
        written = set() if call.operator.changes_layout else set(map(id, call.written))
        for index, tensor in enumerate(results):
            storage = self.storages.get(tensor)
            if storage is None and "view" in node["traits"] and tensor.layout == torch.strided:
                storage = self.storages.share(tensor, call.inputs[0])
            if storage is None:
                name = node["id"] + (f".{index}" if index else "")
                storage = self.storages.add_allocated(tensor, name, kind, node["module"])
                storage.content = object() if expression is None else (expression, index)
                node["bytes"] += storage.bytes
            elif id(tensor) in written:
                self.storages.rewritten(tensor).content = object()
            else:
                storage.views[identity_of(tensor)] = position
                if call.written:
                    self.storages.rewritten(tensor)
                continue
            storage.writer = position
            node["writes"].append(storage)

    def _note_patterns(self, node: Fields, call: Call, site: Site) -> None:
        # One of torch's functions may call several operators. A loop calls the same one again.
        if "view" not in node["traits"] and site.instruction and not site.is_backward:
            instruction, previous = self._previous or (None, node)
            if instruction == site.instruction and previous["op"] != node["op"]:
                previous["traits"].add("in_layer")
                node["traits"].add("in_layer")
            self._previous = site.instruction, node
        self._autograd_nodes[len(self.nodes)] = site.node
        if site.is_backward and call.operator.exact_name == "add" and len(call.inputs) == 2:
            total, storage = call.inputs[0], node["reads"][0]
            is_from_elsewhere = self._autograd_nodes.get(storage.writer) not in (None, site.node)
            if is_from_elsewhere and not is_view(total) and not torch.is_grad_enabled():
                self._accumulations.append(node)
        if "empty" in call.operator.name and (given := self._locator.function_inputs()) is not None:
            needs = [need for x in given for need in _producers(x, self.storages.resident(x))]
            self._hidden_kernels.append((node, site.op, needs))

    def _pass_through(self, source: Tensor, alias: Tensor) -> None:
        if storage := self.storages.get(source):
            storage.views.pop(identity_of(alias), None)
            if (producer := storage.views.get(identity_of(source))) is not None:
                storage.views[identity_of(alias)] = producer

    def _expression(self, call: Call, inputs: list[Tensor]) -> int | None:
        """Return a number that is equal for calls of the same operator on the same inputs."""
        operator = call.operator
        is_pure = operator.namespace == "aten" and not (call.written or call.is_random)
        computes = inputs and not operator.is_view and "empty" not in operator.name
        is_dense = all(x.layout == torch.strided and not x.is_nested for x in inputs)
        if not (is_pure and computes and is_dense) or packed_in(call.args):
            return None

        def key(value: Any) -> object:
            if isinstance(value, Tensor):
                return self.storages.resident(value).content, place_of(value)
            return tuple(map(key, value)) if isinstance(value, list | tuple) else repr(value)

        whole = operator.function, key(call.args), key(list(call.kwargs.items()))
        return self._expressions.setdefault(whole, len(self._expressions))


def _source_of(site: Site) -> Fields:
    """Return the source fields. A line in torch is only ever a ``library_line``, never ``file``."""
    outer = None if site.user_line and site.user_line.is_in_torch else site.user_line
    file, line = outer or (None, None)
    inner = site.line.from_package() if site.line and site.line != outer else None
    return {"file": file, "line": line, "library_line": inner}


def _producers(tensor: Tensor, storage: Storage) -> list[int]:
    """Return the nodes that made this view and that wrote it since, or else its last writer."""
    view, writer = storage.views.get(identity_of(tensor)), storage.writer
    if view is None:
        return [] if writer is None else [writer]
    return [view, writer] if writer is not None and writer > view else [view]


def _accumulate_in_place(node: Fields) -> None:
    """Rewrite a node that sums two gradients as an in-place add, as it would run untraced.

    Autograd accumulates in place if nothing else holds the sum, but not under a dispatch mode.
    """
    total, (result,) = node["reads"][0], node["writes"]
    total = total.merged_into or total
    if total.death == result.birth and total.bytes == result.bytes:
        total.death, total.kind, total.traits = result.death, result.kind, result.traits
        if result.kind == "gradient":
            total.name, total.module = result.name, result.module
        result.merged_into, node["bytes"] = total, 0


def _wait_for(tensors: list[Tensor]) -> bool:
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    for device in devices:
        torch.accelerator.synchronize(device)
    return bool(devices)
