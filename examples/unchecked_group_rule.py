"""A faulty rule for AllGatherMatmul: it calls the output's rows whole, whichever axis the group spans.

That is right only when the group is the one axis that shards x1's rows. See for yourself:

    hp-verify layouts examples/unchecked_group_rule.py
"""

from hyper_parallel import DistributedOp


class AllGatherMatmulDistributedOp(DistributedOp):
    def preprocess(self, args, kwargs):
        x1, x2, *group = args
        flags = [kwargs.get("trans_x2", False), kwargs.get("gather_output", True)]
        # The fault starts here: the group never reaches infer_layout.
        return (x1.to_local(), x2.to_local(), *group), kwargs, [x1.layout, x2.layout, *flags]

    def infer_layout(self, cache_values):
        x1, x2, trans_x2, gather_output = cache_values
        self._check_partial_inputs([x1, x2])
        m, k = x1.alias_tensor_map
        k_of_x2, n = x2.alias_tensor_map[::-1] if trans_x2 else x2.alias_tensor_map
        if isinstance(m, tuple):
            raise ValueError("x1's rows must not be jointly sharded")
        if k != k_of_x2:
            raise ValueError("x1 and x2 must shard k alike")

        product = x1("None", n)
        for axis in k if isinstance(k, tuple) else (k,):
            if axis != "None":
                product.set_partial_by_dev_axis(axis, "sum")
        return (product, x1("None", k) if gather_output else x1("None")), None
