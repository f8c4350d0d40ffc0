"""Makes up for what PyTorch gives its built-in backends, and offers no others a hook for."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from hccl import _extension


def add_missing_methods() -> None:
    """PyTorch calls these on any backend, but defines them only for Gloo's or NCCL's class."""
    from torch._C import _distributed_c10d as native

    def options(backend: Any) -> Any:
        if not _extension.is_ours(backend):
            raise AttributeError("options")
        milliseconds = _extension.operators().timeout(_extension.boxed(backend))
        return native.Backend.Options("hccl", timedelta(milliseconds=milliseconds))  # type: ignore[attr-defined,call-arg]

    missing = {
        # With a device_id, new_group calls it on the ranks that it leaves out. Our groups are made
        # by their members alone.
        "perform_nocolor_split": lambda _backend, _device: None,
        "_set_default_timeout": lambda backend, timeout: backend.set_timeout(timeout),
        "options": property(options),
    }
    for name, method in missing.items():
        if not hasattr(native.Backend, name):
            setattr(native.Backend, name, method)


def _has_backend_of_type(group: Any, kind: Any) -> bool:
    try:
        group._backend_id(kind)
    except RuntimeError:
        return False
    return True


def _is_ours(backend: Any) -> bool:
    return _extension.is_ours(_extension.unwrapped(backend))


def name_groups_as_built_in_ones() -> None:
    """Has a group of ours give Gloo's name if it serves the CPU, and otherwise NCCL's.

    PyTorch names every plug-in's group "custom". TorchRec takes such a group for a mock and skips
    its alltoall, and ShardedTensor takes it for one of GPUs.
    """
    import torch.distributed as dist

    group_class: Any = dist.ProcessGroup
    plain_name = group_class._get_backend_name
    plain_number = group_class._get_sequence_number_for_group

    def our_devices_if_unnamed(group: Any) -> list[Any]:
        is_unnamed = plain_name(group) in ("custom", "undefined")
        return list(_extension.backends_of(group)) if is_unnamed else []

    def name(group: Any) -> Any:
        if not (devices := our_devices_if_unnamed(group)):
            return plain_name(group)
        return "gloo" if any(each.type == "cpu" for each in devices) else "nccl"

    # PyTorch 2.11 refuses this for a plug-in.
    def sequence_number(group: Any) -> Any:
        for device in our_devices_if_unnamed(group):
            return group._get_backend(device)._get_sequence_number_for_group()
        return plain_number(group)

    group_class._get_backend_name = group_class.name = name
    group_class._get_sequence_number_for_group = sequence_number


def keep_out_of_gloos_type() -> None:
    """Files our backends as plug-ins where a group would file them as Gloo's.

    That happens under HCCL_REPLACE and in shrink_group. DDP casts a backend of that type to Gloo's
    C++ class without a check, and would crash.
    """
    import torch.distributed as dist

    group_class: Any = dist.ProcessGroup
    kinds = group_class.BackendType
    plain_register, plain_set_default = (
        group_class._register_backend,
        group_class._set_default_backend,
    )
    plain_name = group_class._get_backend_name  # This must be the one of C++.

    def register(group: Any, device: Any, backend_type: Any, backend: Any = None) -> None:
        was_gloos = _is_ours(backend) and backend_type == kinds.GLOO
        kind = kinds.CUSTOM if was_gloos else backend_type
        # A group keeps one backend of each type, and would give this device to the other plug-in.
        if kind == kinds.CUSTOM and backend is not None and _has_backend_of_type(group, kind):
            has_ours = bool(_extension.backends_of(group))
            if has_ours != _is_ours(backend):
                kind = kinds.UNDEFINED
        plain_register(group, device, kind, backend)
        if was_gloos and plain_name(group) == "gloo":
            plain_set_default(group, kind)

    def set_default(group: Any, backend_type: Any) -> None:
        is_missing = backend_type == kinds.GLOO and not _has_backend_of_type(group, kinds.GLOO)
        plain_set_default(
            group, kinds.CUSTOM if is_missing and _extension.backends_of(group) else backend_type
        )

    group_class._register_backend = register
    group_class._set_default_backend = set_default
