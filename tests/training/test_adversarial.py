import pytest
import torch
import torch.nn.functional as F

from sfumato.device import Runtime
from sfumato.training.adversarial import Adversary, PixelDiscriminator, add_adversarial_losses, compute_ramp

CPU = Runtime(torch.device("cpu"))


def test_the_generator_and_the_discriminator_each_receive_only_their_own_gradient():
    torch.manual_seed(0)
    discriminator, generated, real = (
        PixelDiscriminator(),
        torch.randn(2, 3, 16, 16).requires_grad_(),
        torch.randn(2, 3, 16, 16),
    )
    parameters = list(discriminator.parameters())
    (fake_logits,), (real_logits,) = discriminator([generated], None), discriminator([real], None)
    (direction,) = torch.autograd.grad(F.softplus(-fake_logits).mean(), generated, retain_graph=True)
    logistic_loss = F.softplus(fake_logits).mean() + F.softplus(-real_logits).mean()
    logistic_loss = logistic_loss + 1e-3 * (fake_logits.square().mean() + real_logits.square().mean())
    expected_parameter_gradients = torch.autograd.grad(logistic_loss, parameters)

    adversaries = {"discriminator": Adversary(discriminator, 0.3)}
    losses = add_adversarial_losses(generated, real, lambda x: {"l2": (x - real).square().sum()}, adversaries, CPU)
    sum(losses.values()).backward()

    l2_gradient = 2 * (generated - real)
    torch.testing.assert_close(generated.grad, l2_gradient + 0.3 * l2_gradient.norm() * direction / direction.norm())
    torch.testing.assert_close([x.grad for x in parameters], list(expected_parameter_gradients))
    torch.testing.assert_close(losses, {"l2": (generated - real).square().sum(), "discriminator": logistic_loss})


def test_an_outlier_gradient_is_limited_to_a_multiple_of_the_median():
    generated, slopes = torch.zeros(3, 1, 1, 1, requires_grad=True), torch.tensor([1.0, 2.0, 100.0])
    losses = add_adversarial_losses(generated, generated, lambda x: {"linear": x.flatten() @ slopes}, {}, CPU, 2.5)
    losses["linear"].backward()
    assert generated.grad.flatten().tolist() == pytest.approx([1, 2, 5])


def test_the_ramp_is_zero_then_linear_then_one():
    assert [compute_ramp(step, 10, 3) for step in (0, 9, 10, 11, 13, 99)] == [0, 0, 0.25, 0.5, 1, 1]
