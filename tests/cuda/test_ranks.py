"""Several real ranks, each with an emulated GPU or all on the machine's real ones."""

import time

import pytest
from support.jobs import on_ranks

from shardwright.runtime.cuda.device import visible_gpus

TRAIN = ("shardwright", "train", "--steps", 3, "--seq-len", 2, "--batch-size", 2, "--json")
emulated = pytest.mark.usefixtures("new_emulator")


def _emulate(ranks, setting, *words, **options):
    done = on_ranks(ranks, "emulated", setting, *words, **options)
    return set(done.stdout.split("done on GPU")[-1].splitlines()[0].split() if not done.returncode else ()), done.stderr


@pytest.mark.slow
@emulated
@pytest.mark.cuda_source
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_layout_goes_to_every_other_over_nccl(ranks):
    """Each rank sees only its own GPU, as number 0, as under Slurm's --gpus-per-task."""
    used, said = _emulate(ranks, "own", "redistribution", "cuda")
    assert used >= {"0", "allReduce", "allGather", "reduceScatter", "group", "graphLaunch"} and not said


@emulated
@pytest.mark.cuda_source
@pytest.mark.slow
def test_ranks_may_have_different_collectives_and_groups():
    used, _ = _emulate(4, "own", "unlike_programs", timeout=120)
    assert used >= {"allReduce", "allGather", "graphLaunch"} and "group" not in used


@pytest.mark.slow
@emulated
@pytest.mark.cuda_source
@pytest.mark.parametrize(
    ("ranks", "setting", "message"),
    [
        (2, "shared", "by pinned host buffers, because ranks share a GPU"),
        (2, "shared-cuda-aware", "by CUDA-aware MPI, because ranks share a GPU"),
        (3, "no-nccl", "by pinned host buffers, because NCCL is not installed. Run `pip install"),
        (2, "nccl-fails", "by pinned host buffers, because NCCL did not start (NCCL_ERROR_INVALID_USAGE"),
        (2, "nccl-adds-wrongly", "by pinned host buffers, because NCCL failed its self-test (24 of 24 results"),
        (2, "no-network", "because NCCL did not start (NCCL_ERROR_INTERNAL_ERROR"),
    ],
)
def test_without_nccl_traffic_takes_another_way_and_says_so_once(ranks, setting, message):
    used, said = _emulate(ranks, setting, "redistribution", "cuda")
    assert said.count(message) == 1 and not used & {"group", "graphLaunch"}


@pytest.mark.slow
@emulated
@pytest.mark.cuda_source
@pytest.mark.parametrize(("ranks", "count"), [(2, 1), (4, 12)])
def test_random_graphs_under_random_plans(ranks, count):
    used, _ = _emulate(ranks, "all-visible", "random_graphs", 200, count, "cuda", timeout=500)
    assert str(ranks - 1) in used


@pytest.mark.slow
@emulated
@pytest.mark.cuda_source
@pytest.mark.parametrize(("ranks", "setting", "count"), [(2, "own", 3), (3, "shared", 6), (2, "libraries", 3)])
def test_mixed_precision_under_any_plan(ranks, setting, count):
    _emulate(ranks, setting, "mixed_precision", "cuda", count, timeout=500)


@emulated
@pytest.mark.cuda_source
@pytest.mark.slow
@pytest.mark.parametrize("words", [("redistribution", "cuda"), ("random_graphs", 400, 3, "cuda")], ids=str)
def test_general_kernels_pack_sum_and_compute_slices(words):
    used, _ = _emulate(3, "general", *words, timeout=500)
    assert "group" in used


@emulated
@pytest.mark.cuda_source
@pytest.mark.slow
@pytest.mark.parametrize("setting", ["own", "shared", "libraries"])
def test_stages_overlap_their_traffic_and_add_gradients_in_their_products(setting, tmp_path):
    layouts = [
        "gpt:data=2,pipeline=2,zero=2,interleave=2,micro_batch=1",
        "gpt:tensor=2,pipeline=2,zero=0,schedule=zero-bubble,micro_batch=4,overlap=on",
    ]
    on_ranks(1, "layouts", tmp_path, "numpy", *layouts)
    _emulate(4, setting, "layouts", tmp_path, "cuda", *layouts, timeout=900)


@emulated
@pytest.mark.cuda_source
@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "setting", "first"), [(2, "own", 1), (2, "libraries", 1), (2, "shared", 3), (3, "shared-cuda-aware", 7)]
)
def test_rings_and_all_to_alls_with_further_rounds(ranks, setting, first):
    used, _ = _emulate(ranks, setting, "joint_cuts", first, 1, "cuda", timeout=500)
    assert "launchKernel" in used


@emulated
@pytest.mark.cuda_source
@pytest.mark.slow
def test_mixtral_with_its_experts_split():
    used, _ = _emulate(2, "own", "experts", "cuda", timeout=500)
    assert "launchKernel" in used


@emulated
@pytest.mark.cuda_source
@pytest.mark.slow
def test_if_one_rank_lacks_a_gpu_none_uses_one():
    used, said = _emulate(2, "none-on-1", *TRAIN)
    assert said.count("steps run on the CPU, because on rank 1 CUDA finds no GPU") == 1 and "launchKernel" not in used
    _, said = _emulate(2, "none-on-1", *TRAIN, "--device", "cuda", expect=2)
    assert said.count('device is "cuda", but on rank 1 CUDA finds no GPU') == 1


@pytest.mark.slow
@emulated
@pytest.mark.cuda_source
def test_doctor_names_the_transport_of_the_job():
    found = on_ranks(2, "emulated", "shared", "shardwright", "doctor").stdout
    assert found.count("pinned host buffers for these 2 ranks, because ranks share a GPU") == 1
    assert "Remedy: Start one rank per GPU" in found and "a trial kernel ran" in found


@emulated
@pytest.mark.cuda_source
@pytest.mark.slow
def test_a_network_error_ends_the_job_at_once_with_its_cause():
    done = on_ranks(2, "emulated", "own", "gpu_faults", "link", expect=1)
    assert time.time() - float(done.stdout.split()[-1]) < 8
    assert "NCCL lost its connection between ranks 0, 1 (NCCL_ERROR_REMOTE_ERROR" in done.stderr


@emulated
@pytest.mark.cuda_source
@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "trouble", "message"),
    [
        ("new", "kernel", "cuBLAS (float32, float32) failed its self-test (on rank 1, 1 of"),
        ("new", "timing", ""),
        ("shared-cuda-aware", "mpi", "by pinned host buffers, because CUDA-aware MPI failed its self-test"),
        ("no-nccl", "host", ""),
        ("old-nccl", "streams", ""),
    ],
)
def test_ranks_act_alike_when_one_has_trouble(setting, trouble, message):
    assert message in _emulate(4 if trouble == "streams" else 2, setting, "gpu_faults", trouble)[1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (3, ("redistribution", "cuda")),
        (1, ("random_graphs", 0, 8, "cuda")),
        (2, ("random_graphs", 200, 6, "cuda")),
        (4, ("random_graphs", 300, 3, "cuda")),
        (2, ("mixed_precision", "cuda", 4)),
    ],
    ids=str,
)
def test_on_real_gpus(gpu, ranks, words):
    said = on_ranks(ranks, *words).stderr
    assert ("ranks share a GPU" in said) == (ranks > len(visible_gpus()))
