"""Every rule in float64 NumPy with plain loops. Nothing here comes from capsjax.

A routing problem is a dictionary `votes[child, parent]`, so that one version serves dense and
convolutional layers. A parent is `(position, type)`. Each rule returns dictionaries of poses and
activations by parent, and of couplings by `(child, parent)`.
"""

import itertools
import math

import numpy as np
from scipy.special import digamma, expit, log_expit, logsumexp


def dense_problem(votes):
    children, parents, _ = votes.shape
    return {(i, ((), j)): np.float64(votes[i, j]) for i in range(children) for j in range(parents)}


def conv_problem(poses, kernel, strides, padding, dilation=1):
    """The votes, the parents' grid, and for each pair its index in the couplings' array."""
    rank = kernel.ndim - 4
    grid, window = poses.shape[:rank], kernel.shape[:rank]
    out, before = [], []
    for g, w, s in zip(grid, window, strides, strict=True):
        w = (w - 1) * dilation + 1
        out.append(math.ceil(g / s) if padding == "SAME" else (g - w) // s + 1)
        before.append(max((out[-1] - 1) * s + w - g, 0) // 2 if padding == "SAME" else 0)
    links = []
    for position, slot in itertools.product(np.ndindex(*out), np.ndindex(*window)):
        cell = tuple(position[a] * strides[a] + slot[a] * dilation - before[a] for a in range(rank))
        if all(0 <= cell[a] < grid[a] for a in range(rank)):
            links.append((cell, position, slot))
    return _linked(poses, kernel, links, out)


def transposed_problem(poses, kernel, strides, padding):
    """As `conv_problem`: each child votes into a mirrored window of a finer grid."""
    rank = kernel.ndim - 4
    grid, window = poses.shape[:rank], kernel.shape[:rank]
    out, cut = [], []
    for g, w, s in zip(grid, window, strides, strict=True):
        out.append(g * s + (0 if padding == "SAME" else max(w - s, 0)))
        cut.append(max(w - s, 0) // 2 if padding == "SAME" else 0)
    links = []
    for cell, slot in itertools.product(np.ndindex(*grid), np.ndindex(*window)):
        position = tuple(
            cell[a] * strides[a] + window[a] - 1 - slot[a] - cut[a] for a in range(rank)
        )
        if all(0 <= position[a] < out[a] for a in range(rank)):
            links.append((cell, position, slot))
    return _linked(poses, kernel, links, out)


def _linked(poses, kernel, links, out):
    votes, places = {}, {}
    for cell, position, slot in links:
        for b, c in np.ndindex(kernel.shape[-4:-2]):
            pair = ((*cell, b), (position, c))
            votes[pair] = (np.float64(poses[*cell, b]) @ kernel[*slot, b, c]).ravel()
            places[pair] = (*position, *slot, b, c)
    return votes, tuple(out), places


def children_by_parent(votes):
    children = {}
    for i, j in votes:
        children.setdefault(j, []).append(i)
    return children


def log_softmax(logits, leaky=False):
    rivals = {}
    for (i, _), logit in logits.items():
        rivals.setdefault(i, [0.0] if leaky else []).append(logit)
    totals = {i: logsumexp(values) for i, values in rivals.items()}
    return {(i, j): logit - totals[i] for (i, j), logit in logits.items()}


def softmax(logits, leaky=False):
    return {pair: math.exp(x) for pair, x in log_softmax(logits, leaky).items()}


def squash(s):
    squared = s @ s
    return squared / (1 + squared) * s / math.sqrt(squared)


def lengths(poses):
    return {j: math.sqrt(pose @ pose) for j, pose in poses.items()}


def dynamic(votes, iterations=3, bias=None, leaky=False, scale=lambda j: 1):
    logits = dict.fromkeys(votes, 0.0)
    for _ in range(iterations):
        couplings, poses = softmax(logits, leaky), {}
        for j, children in children_by_parent(votes).items():
            s = scale(j) * sum(couplings[i, j] * votes[i, j] for i in children)
            poses[j] = squash(s if bias is None else s + bias[j[1]])
        for i, j in votes:
            logits[i, j] += votes[i, j] @ poses[j]
    return poses, lengths(poses), couplings


def weighted_moments(votes, log_couplings, activations, j, children):
    logs = [log_couplings[i, j] + math.log(activations[i]) for i in children]
    shares = np.exp(logs - logsumexp(logs))
    mean = sum(w * votes[i, j] for w, i in zip(shares, children, strict=True))
    variance = sum(w * (votes[i, j] - mean) ** 2 for w, i in zip(shares, children, strict=True))
    return math.exp(logsumexp(logs)), mean, variance


def em(
    votes,
    activations,
    beta_u,
    beta_a,
    lambdas=None,
    floor=2,
    unit=lambda j: 1,
    extras=None,
    damped=False,
):
    scores, history = dict.fromkeys(votes, 0.0), []
    follows_sizes, uniform = lambdas is None, softmax(scores)
    lambdas = [2 / 3, 4 / 3, 2] if follows_sizes else lambdas
    for lam in lambdas:
        log_couplings, means, variances, logits = log_softmax(scores), {}, {}, {}
        for j, children in children_by_parent(votes).items():
            mass, means[j], spread = weighted_moments(
                votes, log_couplings, activations, j, children
            )
            variances[j] = spread + floor
            cost = sum((beta_u[j[1]] + math.log(math.sqrt(v))) * mass for v in variances[j])
            logits[j] = lam * (beta_a[j[1]] - cost / unit(j))
            if follows_sizes:
                logits[j] /= len(spread) * sum(uniform[i, j] for i in children)
        for i, j in votes:
            scores[i, j] = log_expit(logits[j])
            for vote, mean, v in zip(votes[i, j], means[j], variances[j], strict=True):
                scores[i, j] -= (vote - mean) ** 2 / (2 * v) + math.log(2 * math.pi * v) / 2
        if damped:
            history.append(dict(scores))
            scores = {pair: sum(x[pair] for x in history) / (len(lambdas) - 1) for pair in votes}
    if extras is not None:
        extras.update(logits=logits, variances=variances)
    couplings = {pair: math.exp(x) for pair, x in log_couplings.items()}
    return means, {j: expit(x) for j, x in logits.items()}, couplings


def variational_bayes(votes, activations, beta_u, beta_a, iterations=3, extras=None):
    dim, scores = len(next(iter(votes.values()))), dict.fromkeys(votes, 0.0)
    for _ in range(iterations):
        log_couplings = log_softmax(scores)
        kappa, nu, m, p, log_lambda, log_pi = {}, {}, {}, {}, {}, {}
        for j, children in children_by_parent(votes).items():
            n, mu, variance = weighted_moments(votes, log_couplings, activations, j, children)
            kappa[j], nu[j] = 1 + n, dim + 1 + n
            m[j], p[j] = n * mu / kappa[j], 1 + n * variance + n / kappa[j] * mu**2
            log_lambda[j] = sum(digamma((nu[j] - d) / 2) for d in range(dim))
            log_lambda[j] += dim * math.log(2) - np.log(p[j]).sum()
        for j in kappa:
            log_pi[j] = digamma(kappa[j]) - digamma(sum(kappa[k] for k in kappa if k[0] == j[0]))
        for i, j in votes:
            quadratic = dim / kappa[j] + nu[j] * ((votes[i, j] - m[j]) ** 2 / p[j]).sum()
            scores[i, j] = log_pi[j] + log_lambda[j] / 2 - quadratic / 2
    logits = {}
    for j in m:
        entropy = dim / 2 * math.log(2 * math.pi * math.e) - log_lambda[j] / 2
        logits[j] = beta_a[j[1]] - math.exp(log_pi[j]) * entropy - beta_u[j[1]]
    if extras is not None:
        extras.update(logits=logits)
    couplings = {pair: math.exp(x) for pair, x in log_couplings.items()}
    return m, {j: expit(x) for j, x in logits.items()}, couplings


def self_attention(votes, prior, scale=lambda j: 1):
    children, poses = children_by_parent(votes), {}
    couplings = softmax(
        {
            (i, j): sum(v @ votes[k, j] for k in children[j]) * min(scale(j), 1) / math.sqrt(len(v))
            for (i, j), v in votes.items()
        }
    )
    for j in children:
        s = sum(
            (couplings[i, j] * scale(j) + prior[i, j] * min(scale(j), 1)) * votes[i, j]
            for i in children[j]
        )
        poses[j] = (1 - math.exp(-math.sqrt(s @ s))) * s / math.sqrt(s @ s)
    return poses, lengths(poses), couplings


def inverted_attention(votes, scale, offset, readout, iterations=2):
    logits = dict.fromkeys(votes, 0.0)
    for _ in range(iterations):
        couplings, poses = softmax(logits), {}
        for j, children in children_by_parent(votes).items():
            s = sum(couplings[i, j] * votes[i, j] for i in children)
            poses[j] = (s - s.mean()) / math.sqrt(s.var() + 1e-5) * scale + offset
        logits = {(i, j): v @ poses[j] / math.sqrt(len(v)) for (i, j), v in votes.items()}
    return poses, {j: expit(pose @ readout) for j, pose in poses.items()}, couplings


def self_routing(votes, activations, logits):
    couplings, poses, parents = softmax(logits), {}, {}
    for j, children in children_by_parent(votes).items():
        mass = sum(couplings[i, j] * activations[i] for i in children)
        parents[j] = mass / sum(activations[i] for i in children)
        poses[j] = sum(couplings[i, j] * activations[i] * votes[i, j] for i in children) / mass
    return poses, parents, couplings


def heinsen(votes, activations, use, ignore, floor=1e-5, iterations=3):
    scores = dict.fromkeys(votes, 0.0)
    for _ in range(iterations):
        couplings, means, logits = softmax(scores), {}, {}
        for j, children in children_by_parent(votes).items():
            used = {i: activations[i] * couplings[i, j] for i in children}
            logits[j] = sum(
                use[i, j] * used[i] - ignore[i, j] * (activations[i] - used[i]) for i in children
            )
            w = {i: used[i] / (sum(used.values()) + 1e-5) for i in children}
            means[j] = sum(w[i] * votes[i, j] for i in children)
            variance = sum(w[i] * (votes[i, j] - means[j]) ** 2 for i in children) + floor
            for i in children:
                terms = (votes[i, j] - means[j]) ** 2 / (2 * variance) + np.log(variance) / 2
                scores[i, j] = log_expit(logits[j]) - terms.sum()
    return means, {j: expit(x) for j, x in logits.items()}, couplings


def as_array(by_parent, out=()):
    """Values by parent as `[*out, types, ...]`."""
    values = np.array([by_parent[j] for j in sorted(by_parent)])
    return values.reshape(*out, -1, *values.shape[1:])


def couplings_array(couplings, places, shape):
    array = np.zeros(shape)
    for pair, value in couplings.items():
        array[places[pair]] = value
    return array
