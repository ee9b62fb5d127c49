"""lm-eval tasks of each kind, on files that the test writes."""

import json

from tests import tiny

NAMES = ["rolling", "choice", "generation"]


def write(folder):
    texts = [{"text": tiny.prose(words, seed=words)} for words in (1, 9, 40, 150, 23)]
    questions = [
        {"text": tiny.prose(3 + 5 * seed, seed), "choices": choices, "answer": seed % 3}
        for seed, choices in enumerate([["the", "a", "in"], ["cold river", "世界 🐧", "seven"]] * 4)
    ]
    write_task(
        folder, "rolling", texts, output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="text"
    )
    write_task(
        folder,
        "choice",
        questions,
        output_type="multiple_choice",
        doc_to_text="text",
        doc_to_choice="choices",
        doc_to_target="answer",
    )
    write_task(
        folder,
        "generation",
        texts[:2],
        output_type="generate_until",
        doc_to_text="text",
        doc_to_target="text",
        generation_kwargs={"until": ["stop."], "max_gen_toks": 4, "do_sample": False},
    )
    return str(folder)


def write_task(folder, name, rows, **settings):
    data = folder / f"{name}.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    # JSON is YAML.
    (folder / f"{name}.yaml").write_text(json.dumps(task | settings))


def run(model, folder, names=NAMES, **settings):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=folder, include_defaults=False)
    return simple_evaluate(model, tasks=list(names), task_manager=manager, bootstrap_iters=0, **settings)


def responses(results, name):
    """Each request's answer, in the order of the task's file."""
    samples = sorted(results["samples"][name], key=lambda sample: sample["doc_id"])
    return [response for sample in samples for (response,) in sample["resps"]]
