"""scikit-learn estimators that model interactions, for arrays and pandas or Polars frames."""

from featurelab.estimators.base import Classifier, Regressor
from featurelab.estimators.lassos import (
    AllPairsLasso,
    HierarchicalLasso,
    PliableLasso,
    ReluctantLasso,
)
from featurelab.estimators.sian import SIAN


class SIANRegressor(SIAN, Regressor):
    __doc__ = SIAN.__doc__


class SIANClassifier(SIAN, Classifier):
    __doc__ = SIAN.__doc__


class AllPairsLassoRegressor(AllPairsLasso, Regressor):
    __doc__ = AllPairsLasso.__doc__


class AllPairsLassoClassifier(AllPairsLasso, Classifier):
    __doc__ = AllPairsLasso.__doc__


class HierarchicalLassoRegressor(HierarchicalLasso, Regressor):
    __doc__ = HierarchicalLasso.__doc__


class HierarchicalLassoClassifier(HierarchicalLasso, Classifier):
    __doc__ = HierarchicalLasso.__doc__


class ReluctantLassoRegressor(ReluctantLasso, Regressor):
    __doc__ = ReluctantLasso.__doc__


class ReluctantLassoClassifier(ReluctantLasso, Classifier):
    __doc__ = ReluctantLasso.__doc__


class PliableLassoRegressor(PliableLasso, Regressor):
    __doc__ = PliableLasso.__doc__


class PliableLassoClassifier(PliableLasso, Classifier):
    __doc__ = PliableLasso.__doc__
