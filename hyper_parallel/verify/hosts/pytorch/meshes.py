"""The ways in which a program comes by a DeviceMesh. Standalone scripts carry a copy of these functions."""

import itertools

import torch.distributed.device_mesh as device_mesh

from ...numerics.geometry import Shape


def plain_mesh(shape: Shape, names: tuple[str, ...]) -> device_mesh.DeviceMesh:
    return device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)


def sliced_mesh(shape: Shape, names: tuple[str, ...]) -> device_mesh.DeviceMesh:
    """Half of a parent with one more axis, so that the ranks are not adjacent."""
    parent = (names[0], "other", *names[1:])
    return device_mesh.init_device_mesh("cpu", (shape[0], 2, *shape[1:]), mesh_dim_names=parent)[names]


def flattened_mesh(shape: Shape, names: tuple[str, ...]) -> device_mesh.DeviceMesh:
    """One axis made of two; or several axes with flattened forms, over which PyTorch then merges collectives."""
    if len(shape) == 1:
        major = 2 - shape[0] % 2
        return device_mesh.init_device_mesh("cpu", (major, shape[0] // major), mesh_dim_names=("a", "b"))._flatten(
            *names
        )
    mesh = device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)
    for axes in dict.fromkeys([*itertools.combinations(names, 2), names]):
        mesh[axes]._flatten()
    return mesh
