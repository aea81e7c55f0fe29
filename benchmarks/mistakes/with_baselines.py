"""Stable-Baselines3's agents, with their own loops and defaults. All are healthy."""

import stable_baselines3 as sb3

import layerwatch
from benchmarks.mistakes.setups import Job, stack


def train(job: Job, kind, world, steps_per_update, **changes):
    agent = kind("MlpPolicy", world, seed=job.seed, device="cpu", **changes)
    policy = agent.policy
    has_actor = hasattr(policy, "actor")
    optimizers = (
        [policy.critic.optimizer, policy.actor.optimizer] if has_actor else policy.optimizer
    )
    with layerwatch.watch(policy, optimizers, **job.options) as run:
        agent.learn(round(job.steps * steps_per_update))
    return run


add = stack("Stable-Baselines3", train)
add("PPO", kind=sb3.PPO, world="CartPole-v1", steps_per_update=6.4)
add("DQN", kind=sb3.DQN, world="CartPole-v1", steps_per_update=12, target_update_interval=1000)
add = stack("Stable-Baselines3, other agents", train, is_held_out=True)
add("A2C", kind=sb3.A2C, world="CartPole-v1", steps_per_update=5)
add("SAC", kind=sb3.SAC, world="Pendulum-v1", steps_per_update=1.25)
add("TD3", kind=sb3.TD3, world="Pendulum-v1", steps_per_update=1.25)
