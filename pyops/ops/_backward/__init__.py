"""The ops' backward passes, a module for each family. Importing one attaches its gradients."""

from pyops.ops._backward import attention, experts, norm, routing  # noqa: F401
