"""What `compile_model` records about a model, and how that spares a session its trials."""

import base64
import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, cast

import numpy as np

from asyncnnfw._errors import InputError, ModelError
from asyncnnfw._models.parts import SHAPES, Parts, reading_parts
from asyncnnfw._models.source import ModelSource
from asyncnnfw._opening.description import Description
from asyncnnfw._opening.devices import Devices, Placement
from asyncnnfw._opening.fixed_shapes import chosen_lengths
from asyncnnfw._opening.plan import DevicePlan, Plan
from asyncnnfw._options import BatchPolicy, EngineName, Options
from asyncnnfw._runtime.layout import DevicePolicy, Padding
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._trials.devices import Probe

# The options that decide what a compiled form computes.
_OF_THE_GRAPH = ("signature", "outputs", "input_shapes")
_OF_THE_ENGINE = ("cpu_fallback", "int8_kernels", "optimization", "precision", "provider")


@dataclass(frozen=True)
class Compiled:
    engine: EngineName
    device: str
    """This is the device's kind, with no index."""
    fixed_shapes: bool
    graph_options: Mapping[str, Any]
    engine_options: Mapping[str, object]
    batching: bool | BatchPolicy
    plan: DevicePlan
    lifted: bool
    probe: Probe | None
    release: str
    """The version of asyncnnfw that made the plan."""

    @classmethod
    def of(cls, plan: Plan, devices: Devices) -> Self:
        (placement,), options = devices.placements, devices.options
        own, runner = plan.devices[placement.device], devices.on(placement).runner
        given = dict(options.engine_options or {})
        if "provider" in placement.settings:
            given["provider"] = placement.settings["provider"]
        return cls(
            cast(EngineName, devices.engine.name),
            placement.device.kind,
            placement.fixed_shapes,
            {name: getattr(options, name) for name in _OF_THE_GRAPH},
            {key: given[key] for key in _OF_THE_ENGINE if key in given},
            options.batching,
            own,
            plan.lifted,
            Probe.of(runner, plan.model.samples, own.warm_up, devices.compares(placement)),
            _this_release(),
        )

    def record(self) -> dict[str, Any]:
        """Returns the JSON record. Users keep these, so every later release must read them."""
        plan, padding, probe = self.plan, self.plan.padding, self.probe
        record = {
            "release": self.release,
            "engine": self.engine,
            "device": self.device,
            "fixed_shapes": self.fixed_shapes,
            "graph_options": self.graph_options,
            "engine_options": self.engine_options,
            "batching": _policy(self.batching),
            "lifted": self.lifted,
            "policy": asdict(plan.policy),
            "evidence": plan.evidence,
            "reason": plan.reason,
            "compiled_lengths": plan.compiled_lengths,
            "padding": {
                "values": [(i, _encoded(value)) for i, value in padding.values.items()],
                "trims": list(padding.trims.items()),
                "ties": padding.ties,
                "shapes": padding.shapes,
                "mask": padding.mask,
            },
            "probe": probe
            and {
                "inputs": list(map(_encoded, probe.inputs)),
                "outputs": list(map(_encoded, probe.outputs)),
                "compared": probe.compared,
            },
        }
        return dict(_as_json(record))

    @classmethod
    def read(cls, parts: Parts) -> Self:
        with reading_parts(parts.path):
            record, stored, probe = parts.record, parts.record["padding"], parts.record["probe"]
            padding = Padding(
                {i: _decoded(*value) for i, value in stored["values"]},
                {(i, axis): (k, source) for (i, axis), (k, source) in stored["trims"]},
                stored["ties"],
                list(map(tuple, stored["shapes"])),
                stored["mask"],
            )
            plan = DevicePlan(
                DevicePolicy(**record["policy"]),
                record["evidence"],
                padding,
                record["reason"],
                compiled_lengths=record["compiled_lengths"],
            )
            graph_options = dict(record["graph_options"])
            if shapes := graph_options["input_shapes"]:
                graph_options["input_shapes"] = {
                    name: [range(n["start"], n["stop"]) if isinstance(n, dict) else n for n in each]
                    for name, each in shapes.items()
                }
            return cls(
                record["engine"],
                record["device"],
                record["fixed_shapes"],
                graph_options,
                record["engine_options"],
                BatchPolicy(**record["batching"]) if record["batching"] else False,
                plan,
                record["lifted"],
                probe
                and Probe(
                    [_decoded(*array) for array in probe["inputs"]],
                    [_decoded(*array) for array in probe["outputs"]],
                    probe["compared"],
                ),
                record.get("release", "0.2.0"),
            )

    def options_for(self, label: str, options: Options) -> Options:
        """Adds the options that it was compiled with. Raises if the user's contradict them."""
        kinds = [device.kind for device in options.devices]
        if options.engine not in ("auto", self.engine) or self.device not in kinds:
            raise ModelError(
                f"{label} was compiled for device={self.device!r} and engine={self.engine!r}; "
                "open it with those, or open the model that it was made from"
            )
        given = options.engine_options or {}
        asked = {**given, **{name: getattr(options, name) for name in _OF_THE_GRAPH}}
        stored = {**self.engine_options, **self.graph_options}
        for name in (*_OF_THE_GRAPH, *_OF_THE_ENGINE):
            value, was = asked.get(name), stored.get(name)
            if value in (None, "auto") or _as_json(value) == _as_json(was):
                continue
            if was is None and name == "cpu_fallback":  # Allowing it changes nothing that compiled.
                continue
            how = f"without {name}" if was is None else f"with {name}={was!r}"
            raise InputError(
                f"{label} was compiled {how}, so it cannot have {name}={value!r}; "
                "leave that out, or compile it again"
            )
        if lengths := self.plan.compiled_lengths:
            given = {"lengths": lengths, **given}
        return replace(
            options,
            engine=self.engine,
            engine_options={**given, **self.engine_options},
            batching=self.batching if options.batching is True else options.batching,
            **self.graph_options,
        )

    def filled_in(self, options: Options) -> Options:
        """Adds its options as defaults, so that compiling it again computes the same."""
        kept = {name: was for name, was in self.graph_options.items() if not getattr(options, name)}
        batching = self.batching if options.batching is True else options.batching
        return replace(options, batching=batching, **kept)

    def placed(self, placement: Placement, source: ModelSource) -> Placement:
        """Tells the engine where the compiled forms are, if they are for this kind of device."""
        settings = {**placement.settings, "compiled_in": f"{source.path}/{SHAPES}"}
        if self.fixed_shapes:
            settings["fixed_shapes"] = "1"
        suits = placement.device.kind == self.device
        return replace(placement, settings=settings) if suits else placement

    def holds_for(self, options: Options) -> bool:
        """Trials are run again only for another batch policy, or for other lengths."""
        lengths = set(chosen_lengths(options))
        other_lengths = self.plan.policy.pad and not lengths <= set(self.plan.compiled_lengths)
        return not other_lengths and _policy(options.batching) == _policy(self.batching)

    def spares_trials(self, placement: Placement) -> bool:
        """Another release's trials may have looked for less.

        But a device that compiles for each shape must keep to the shapes that it has.
        """
        is_current = self.release == _this_release() or placement.fixed_shapes
        return is_current and self.device == placement.device.kind

    def plan_for(self, options: Options, model: Description) -> DevicePlan:
        """Keeps what was measured and tried, but takes its grounds from today's proofs."""
        plan, delay = self.plan, options.policy.max_delay if options.policy else 0
        # The times were those of the machine that compiled it.
        policy = replace(plan.policy, max_delay=float(delay), seconds=0)
        if plan.evidence in ("proved", "tested"):
            plan = replace(plan, evidence="proved" if model.analysis.proves else "tested")
        if not policy.pad:
            return replace(plan, policy=policy)
        padding, tried = model.padding, plan.padding
        if padding.values.keys() != tried.values.keys():
            policy = replace(policy, pad=False, lengths=())
            return replace(plan, policy=policy, padding=Padding(), reason=model.why_unpadded)
        if padding.evidence == "proved":
            lengths = [n for n in policy.lengths if all(n in r for r in padding.lengths.values())]
            policy = replace(policy, lengths=lengths)
        else:
            padding = replace(padding, trims=tried.trims, ties=tried.ties)
        return replace(plan, policy=policy, padding=replace(padding, shapes=tried.shapes))


def _this_release() -> str:
    return importlib.metadata.version("asyncnnfw")


def _as_json(value: object) -> Any:
    def plain(value: object) -> object:
        if isinstance(value, range):
            return {"start": value.start, "stop": value.stop}
        return dict(value) if isinstance(value, Mapping) else np.asarray(value).tolist()

    return json.loads(json.dumps(value, default=plain))


def _policy(batching: bool | BatchPolicy) -> dict[str, Any] | None:
    """Returns the part of a batch policy that trials depend on."""
    if not (asked := BatchPolicy() if batching is True else batching):
        return None
    asked = replace(asked, verify=True) if asked.verify == "proof" else asked
    return dict(_as_json({n: getattr(asked, n) for n in ("max_size", "axis", "pad", "verify")}))


def _encoded(array: Array) -> tuple[str, tuple[int, ...], str]:
    return array.dtype.name, array.shape, base64.b64encode(array.tobytes()).decode()


def _decoded(dtype: str, shape: Sequence[int], data: str) -> Array:
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
