"""Mistakes in PYTORCH_ALLOC_CONF and its kin."""

import pytest
from support import python

from autopatch.lifecycle import allocator_conf
from autopatch.lifecycle.allocator_conf import allocator_keys

CUDA = "PYTORCH_CUDA_ALLOC_CONF"
MISTAKES = [
    ({CUDA: "expandable_segmnts:True"}, "no key expandable_segmnts. Did you mean expandable_segments?"),
    ({CUDA: "max_split_size_mb=128"}, "write max_split_size_mb:128, not max_split_size_mb=128"),
    ({"PYTORCH_HIP_ALLOC_CONF": "expandable_segments:true"}, "write expandable_segments:True"),
    ({CUDA: "", "PYTORCH_ALLOC_CONF": "backend:native"}, f"{CUDA} hides PYTORCH_ALLOC_CONF"),
    ({"PYTORCH_CUDA_ALOC_CONF": "backend:native"}, f"torch ignores PYTORCH_CUDA_ALOC_CONF. Did you mean {CUDA}?"),
]


@pytest.mark.parametrize(("variables", "warning"), MISTAKES)
def test_a_mistake_warns_once_without_touching_cuda(variables, warning):
    child = python("import torch, triton; print(torch.cuda.is_initialized())", check=False, **variables)
    assert child.stdout == "False\n" or "c10::Error" in child.stderr  # CUDA builds abort on key=value, after we spoke
    assert child.stderr.count("autopatch:") == 1
    assert warning in child.stderr


def test_a_mistake_is_an_error_if_strict():
    child = python("import torch", check=False, AUTOPATCH_STRICT=1, **MISTAKES[0][0])
    assert f"AutopatchError: {CUDA}: this torch has no key" in child.stderr


@pytest.mark.harmless
@pytest.mark.parametrize(
    "variables",
    [
        {CUDA: " expandable_segments : True , max_split_size_mb:128,"},
        {CUDA: "roundup_power2_divisions:[256:1,512:2,>:8],garbage_collection_threshold:0.6"},
        {CUDA: "backend:cudaMallocAsync", "PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"},
        {"PYTORCH_NPU_ALLOC_CONF": "x:1", "MALLOC_CONF": "x:1", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    ],
)
def test_valid_settings_draw_no_warning(variables):
    assert allocator_conf.findings(variables, allocator_keys("2.13.0+cpu")) == []


@pytest.mark.harmless
@pytest.mark.parametrize("version", ["2.99.0", "2.16.0.dev20260101"])
def test_keys_are_not_checked_on_a_torch_that_we_do_not_know(version):
    assert allocator_conf.findings({CUDA: "new_key:1"}, allocator_keys(version)) == []
