"""Package a spec directory as a pickle-free MLflow model."""

import inspect
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import yaml
from mlflow import pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, ColSpec, Schema

import featurelab
from featurelab.registry import featurelab_model
from featurelab.spec.cross_spec import CrossSpec
from featurelab.spec.status import describe_state

# The dependencies for loading and applying a spec. The model bundles featurelab's source.
REQUIREMENTS = (
    *("mlflow", "numpy", "pandas", "polars", "pyarrow", "pydantic", "narwhals"),
    *("chardet", "clevercsv", "xopen"),
)


@contextmanager
def package_spec_as_model(spec_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory with the files of `spec_directory` and the MLflow model files."""
    with tempfile.TemporaryDirectory(prefix="featurelab-") as temporary_directory:
        shutil.copytree(spec_directory, model_directory := Path(temporary_directory) / "model")
        spec = CrossSpec.load(model_directory)
        model = Model(signature=_build_signature(spec), metadata=describe_state(spec) or None)
        pyfunc.add_to_model(model, "featurelab_model", code="code", python_env="python_env.yaml")
        model.save(model_directory / "MLmodel")
        pinned_requirements = [
            f"{package_name}=={version(package_name).partition('+')[0]}\n"
            for package_name in REQUIREMENTS
        ]
        (model_directory / "requirements.txt").write_text("".join(pinned_requirements))
        python_environment = {"python": "{}.{}.{}".format(*sys.version_info)}
        dependencies = {"build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
        (model_directory / "python_env.yaml").write_text(
            yaml.safe_dump(python_environment | dependencies)
        )
        _write_code(model_directory / "code")
        yield model_directory


def _build_signature(spec: CrossSpec) -> ModelSignature:
    """Return the MLflow signature of `spec`, with `AnyType` inputs.

    With a narrower type, MLflow would reject or convert values that the spec accepts.
    """
    optional_columns = [
        column_name
        for column_name in spec.optional_columns or [spec.source["label"]]
        if column_name not in spec.feature_columns
    ]
    input_specs = [ColSpec(AnyType(), column_name) for column_name in spec.feature_columns]
    input_specs += [
        ColSpec(AnyType(), column_name, required=False) for column_name in optional_columns
    ]
    output_specs = [ColSpec("integer", column_name) for column_name in spec.sizes] or [
        ColSpec("integer")
    ]
    return ModelSignature(Schema([*input_specs]), Schema([*output_specs]))


def _write_code(directory: Path) -> None:
    directory.mkdir()
    (directory / "featurelab_model.py").write_text(inspect.getsource(featurelab_model), "utf-8")
    package_directory = Path(featurelab.__file__).parent
    source_paths = [
        *package_directory.glob("*.py"),
        *package_directory.glob("io/*.py"),
        *package_directory.glob("spec/**/*.py"),
    ]
    with zipfile.ZipFile(directory / "featurelab.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for source_path in sorted(source_paths):
            archive.write(source_path, source_path.relative_to(package_directory.parent))
