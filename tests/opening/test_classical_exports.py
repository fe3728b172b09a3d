"""Default exports from scikit-learn, LightGBM and XGBoost run and batch with no options."""

import asyncio
import importlib

import numpy as np
import onnx
import onnxruntime
import pytest
from support.ml_models import CITIES, assert_same
from support.needs import missing

from asyncnnfw import open_session

# The exporters' warnings are about their own dependencies.
pytestmark = [pytest.mark.asyncio, pytest.mark.filterwarnings("ignore")]
random = np.random.default_rng(0)
NUMBERS = random.random((60, 5), np.float32)
COLUMNS = np.stack([random.choice(CITIES, 60), random.choice(["f", "m"], 60)], 1).astype(object)
WORDS = ["good", "bad", "film", "plot", "the"]
TEXTS = np.array([" ".join(random.choice(WORDS, i % 9)) for i in range(60)], object)
LABELS = random.integers(0, 3, 60)


def need(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        missing(f"{name} is not installed; run `pip install --group exporters`")


def from_scikit_learn(data, labels, *steps):
    def make(path):
        module, _, name = f"sklearn.{path}".rpartition(".")
        return getattr(need(module), name)()

    fitted = need("sklearn.pipeline").make_pipeline(*map(make, steps)).fit(data, labels)
    types = need("skl2onnx.common.data_types")
    kind = types.StringTensorType if data.dtype == object else types.FloatTensorType
    return need("skl2onnx").convert_sklearn(
        fitted, initial_types=[("X", kind([None, *data.shape[1:]]))]
    )


async def check(model, data):
    for node in model.graph.node:
        if node.op_type == "StringNormalizer":  # Its default locale may not be installed.
            node.attribute.append(onnx.helper.make_attribute("locale", "C.UTF-8"))
    model, requests = model.SerializeToString(), np.array_split(data, 40)
    stock = onnxruntime.InferenceSession(model)
    async with open_session(model) as session:
        assert session.batching.evidence == "proved", session.batching.reason
        assert [info.shape[0] for info in session.outputs] == [None] * len(session.outputs)
        results = await asyncio.gather(*map(session.run, requests))
    for request, outputs in zip(requests, results, strict=True):
        assert_same(outputs, stock.run(None, {"X": request}))


@pytest.mark.parametrize(
    ("data", "steps"),
    [
        (NUMBERS, ["preprocessing.StandardScaler", "ensemble.RandomForestClassifier"]),
        (NUMBERS, ["svm.SVC"]),
        (COLUMNS, ["preprocessing.OneHotEncoder", "linear_model.LogisticRegression"]),
        (TEXTS, ["feature_extraction.text.TfidfVectorizer", "linear_model.LogisticRegression"]),
        (TEXTS, ["feature_extraction.text.CountVectorizer", "naive_bayes.MultinomialNB"]),
    ],
)
async def test_scikit_learn(data, steps):
    await check(from_scikit_learn(data, np.array(CITIES)[LABELS], *steps), data)


@pytest.mark.parametrize(
    ("package", "name"), [("lightgbm", "LGBMClassifier"), ("xgboost", "XGBClassifier")]
)
async def test_boosted_trees(package, name):
    fitted = getattr(need(package), name)(n_estimators=5, n_jobs=1).fit(NUMBERS, LABELS)
    features = need("onnxmltools.convert.common.data_types").FloatTensorType([None, 5])
    convert = getattr(need("onnxmltools"), f"convert_{package}")
    await check(convert(fitted, initial_types=[("X", features)]), NUMBERS)
