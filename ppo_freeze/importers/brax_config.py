"""Moved."""

from ppo_freeze.importers.brax import OUR_KEY as OUR_KEY
from ppo_freeze.importers.brax import PPO_CONFIG as PPO_CONFIG
