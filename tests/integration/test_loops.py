"""A script's own loop, and the trainers of other libraries, on real ranks."""

import socket

import pytest
from support.jobs import PROGRAMS, on_ranks, shardwright
from support.loops import LOOPS
from support.scripts import SCRIPTS

TRAINERS = "plain dropout_resumes sft sft_by_default sft_with_lora dpo dpo_by_default dpo_with_lora with_lightning"


@pytest.mark.slow
def test_loops_under_each_kind_of_plan():
    names = "images_with_batch_norm_and_accuracy variational_autoencoder language_model_with_its_loss_outside"
    on_ranks(2, "loops", "numpy", 0, *names.split())


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "first_plan"), [(2, 0), (2, 1), (2, 2), (3, 3), (3, 4), (3, 5)])
def test_every_loop_under_every_kind_of_plan(ranks, first_plan):
    on_ranks(ranks, "loops", "cpu" if first_plan == 1 else "numpy", first_plan, *LOOPS, timeout=580)


@pytest.mark.slow
def test_scripts_that_edit_their_models():
    on_ranks(2, "loops", "numpy", 0, *SCRIPTS, timeout=580)


@pytest.mark.slow
def test_a_loss_outside_the_model_is_split_and_pipelined_and_weights_come_from_files(tmp_path):
    on_ranks(2, "prepared_plans", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_one_rank_reads_calls_and_saves_alone(ranks, tmp_path):
    on_ranks(ranks, "prepared_alone", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("backward", "rank 0 called backward through model 1 (Sequential), but rank 1 called optimizer.step"),
        ("step", "rank 0 called optimizer.step, but rank 1 called model 1"),
        ("batches", "the batches differ between ranks"),
        ("labels", "rank 1 has computed another loss"),
        ("clip", "rank 1 has scaled or cleared the gradients otherwise"),
    ],
)
def test_ranks_that_do_otherwise_get_an_error(mistake, words):
    assert words in shardwright("run", "-n", 2, PROGRAMS / "prepared_alone.py", mistake, expect=2, timeout=120).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "cases"), [(2, "plain"), (1, TRAINERS), (2, TRAINERS)], ids=["plain", "1", "2"])
def test_trainers_train_evaluate_save_and_resume_as_without_us(ranks, cases, tmp_path):
    on_ranks(ranks, "trainers", tmp_path, *cases.split(), timeout=580)


@pytest.mark.slow
def test_a_trainer_for_which_accelerate_has_started_gloo(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    on_ranks(2, "trainers", tmp_path, "after_gloo", env={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)})
