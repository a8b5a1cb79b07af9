from . import ratings as ratings
from .comparison.evaluation import evaluate as evaluate
from .comparison.ranking import Comparison as Comparison
from .comparison.workflow import compare as compare
from .errors import InputError as InputError
from .fitting.interface import Fit as Fit
from .fitting.interface import load as load
from .fitting.workflow import fit as fit
from .fitting.workflow import resume as resume
from .model.specification import Model as Model
from .ratings import Ratings as Ratings
from .ratings import read as read
from .reports import figures as figures
from .reports import report as report
from .reports.description import describe as describe
from .simulation import simulate as simulate
from .simulation.judge_pairs import judge_pairs as judge_pairs
from .simulation.recovery import recover as recover

__version__: str
