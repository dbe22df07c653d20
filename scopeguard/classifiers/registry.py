"""The classifier types that a manifest can name."""

from scopeguard.classifiers.base import ClassifierFactory, RequestClassifier
from scopeguard.classifiers.kernel.classifier import KernelClassifier
from scopeguard.classifiers.learned.classifier import LearnedClassifier
from scopeguard.classifiers.learned.config import CLASSIFIER_TYPE
from scopeguard.classifiers.multilingual.classifier import MultilingualClassifier
from scopeguard.classifiers.multilingual.labelling import LanguageLabeller
from scopeguard.errors import ArtifactError
from scopeguard.scopes.group import ScopeGroup

_factories: dict[str, ClassifierFactory] = {"kernel": KernelClassifier, CLASSIFIER_TYPE: LearnedClassifier}


def register_classifier(type_name: str, factory: ClassifierFactory) -> None:
    """Make `factory` create the classifier of the scopes whose manifest names `type_name`."""
    _factories[type_name] = factory


def create_classifier(group: ScopeGroup, *, early_exit: bool) -> RequestClassifier:
    scope = group.scopes[0]
    type_name = scope.manifest.classifier.type
    if type_name not in _factories:
        raise ArtifactError(f"{scope.ref} has the unknown classifier type {type_name!r}. Upgrade ScopeGuard.")
    classifier = _factories[type_name](group, early_exit=early_exit)
    if group.languages:
        classifier = MultilingualClassifier(group, classifier)
    if group.languages or type_name == CLASSIFIER_TYPE:  # artifacts of formats 1 and 2 keep their reasons
        classifier = LanguageLabeller(classifier, group.languages)
    return classifier
