"""Preparing for inference, and knowing when it has to be done again."""

from asyncnnfw._errors import InferenceError, InputError, ModelError
from asyncnnfw.nnfw._binding import NativeSession
from asyncnnfw.nnfw._loaded import LoadedModel
from asyncnnfw.nnfw._order import READY, CallOrder, State
from asyncnnfw.nnfw._settings import Settings


class Preparation:
    """Owns what is known of how the model's native session was prepared.

    In the states PREPARED and FINISHED, that session matches the chosen signature's shapes,
    layouts and types, unless `stale` is true. Every run calls `refresh` first.
    """

    def __init__(self, order: CallOrder, settings: Settings, model: LoadedModel) -> None:
        self._order, self._settings, self._model = order, settings, model
        self.reset()

    def reset(self) -> None:
        """Forgets everything, as a newly loaded model needs."""
        self._stale = False
        self._proven = False
        self._by_path = False  # Whether the native session knows the model's path.
        self._can_switch = False  # Whether it can run any signature as that is declared.

    @property
    def stale(self) -> bool:
        """Whether the next run must prepare again."""
        return self._stale

    @property
    def proven(self) -> bool:
        """Whether a run at these shapes has succeeded, and no input values could fail the next."""
        return self._proven

    def tensor_changed(self) -> None:
        """Notes a change to a tensor's shape, layout or type."""
        if self._order.state in READY:
            self._model.tensors.forget_outputs()
            self.signature_changed()

    def signature_changed(self) -> None:
        self._stale, self._proven = True, False
        self._order.enter(State.PREPARED)

    def model_changed(self) -> None:
        """Notes that another model has taken over the tensors of a prepared one."""
        self.reset()
        self.signature_changed()

    def require_path(self) -> None:
        """Makes the next run prepare again, unless the native session knows the model's path."""
        self._stale |= not self._by_path

    def run_failed(self) -> None:
        # The Dataflow executor crashes in the run after a failed one.
        self._stale = self._settings.executor != "Linear"

    def run_succeeded(self) -> None:
        if not (self._proven or self._model.tensors.shapes_follow_data):
            # The Linear executor stood in for Parallel until now, and the next run changes over.
            self._proven, self._stale = True, self._settings.executor == "Parallel"

    def refresh(self) -> None:
        """Prepares, if that is needed before a run."""
        settings, tensors = self._settings, self._model.tensors
        if self._stale or self._order.state is State.MODEL_LOADED:
            self.prepare()
        chained = tensors.signature.is_chained
        if tensors.shapes_follow_data and not (settings.internal_outputs or chained):
            # onert can give an output whose shape depends on the data only in its own memory.
            settings.set_prepare_config("enable_internal_output_alloc")
            self.prepare()

    def prepare(self) -> None:
        settings, model, tensors = self._settings, self._model, self._model.tensors
        if "train" in settings.backends():  # nnfw_prepare crashes on it.
            raise InputError("the backend 'train' is for train_prepare; set another for prepare")
        if self._can_switch and tensors.as_declared and not settings.internal_outputs:
            model.copy.check(tensors.signature)
            model.native.set_signature_run(tensors.signature.name.encode())
        else:
            self._prepare_anew()
        tensors.adopt_shapes(model.native)
        if settings.internal_outputs:
            for index in range(len(tensors.outputs)):
                model.native.leave_output_inside(index)
        settings.replay_after_prepare(model.native)
        self._stale = False
        self._order.enter(State.PREPARED)

    def _prepare_anew(self) -> None:
        settings, model, tensors = self._settings, self._model, self._model.tensors
        signature = tensors.signature
        # onert needs the model's path to switch signatures, and to quantize it.
        several = len(signature.all_names) > 1
        by_path = several or bool(settings.value_of(NativeSession.set_quantized_model_path))
        native = model.reopen(by_path)
        settings.replay_before_prepare(native)
        if settings.executor == "Parallel" and not self._proven:
            native.set_config(b"EXECUTOR", b"Linear")  # Parallel aborts the process if a run fails.
        try:
            native.prepare()
        except InferenceError as error:
            raise (ModelError if tensors.as_declared else InputError)(str(error)) from None
        model.replace_native(native)
        self._by_path = by_path
        self._can_switch = (
            several
            and model.copy.is_1_31
            and signature.is_first
            and tensors.as_declared
            and settings.executor == "Linear"
            and not (signature.custom_operators or settings.internal_outputs)
        )
