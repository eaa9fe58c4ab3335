"""Where an operator departs from what its schemas alone would give.

Overloads are named as in `torch.ops.aten`, and parameters as callers name them.
"""

import re


def words_of(text: str) -> frozenset[str]:
    """The words of `text`, in which `a{b,c}` stands for `ab` and `ac`."""
    words: list[str] = []
    for word in text.split():
        if choice := re.search(r"\{(.*?)\}", word):
            before, after = word[: choice.start()], word[choice.end() :]
            words += words_of(" ".join(before + item + after for item in choice[1].split(",")))
        else:
            words.append(word)
    return frozenset(words)


ABSENT = words_of("""
    {addmm,baddbmm,bmm,mm}.dtype_out {sum,prod,median,nanmedian}.out
    norm.{dtype_out,ScalarOpt_dtype_out,Scalar_out}
    bernoulli.Tensor_out normal.out _add_relu.Scalar_out upsample_{bilinear,nearest}2d.vec_out
""")
"""`out` overloads that the C++ InfiniOps leaves out."""

IN_PLACE = words_of("""
    bitwise_{and,or,xor}_.{Tensor,Scalar} bitwise_{left,right}_shift_.{Tensor,Tensor_Scalar}
    {copysign,fmod,remainder}_.{Tensor,Scalar} xlogy_.{Tensor,Scalar_Other}
    {eq,ne,not_equal,ge,greater_equal,gt,greater,le,less_equal,lt,less}_.{Tensor,Scalar}
    {pow,float_power,lerp}_.{Tensor,Scalar}
    {floor_divide,multiply,true_divide,sub,subtract,clamp_max,clamp_min}_.Tensor
    {div,divide}_.{Tensor,Tensor_mode}
""")
"""In-place overloads that appear as they are: they have no `out`, and change `input`."""

ON_A_COPY = words_of("""
    {add,mul}_.Tensor fill_.{Scalar,Tensor}
    divide_.{Scalar,Scalar_mode} {true_divide,multiply,subtract}_.Scalar
    masked_fill_.{Scalar,Tensor} index_fill_.int_{Scalar,Tensor} random_.{from,to}
""")
"""In-place overloads that gain an `out`, which starts as a copy of `input`."""

_TENSORS_FIRST = {
    "gather index_{select,add,copy,reduce,fill} scatter{,_add,_reduce}": "index source src value",
    "diff": "prepend append",
    "elu_backward": "self_or_result",
    "fractional_max_pool{2,3}d": "random_samples",
    "fractional_max_pool{2,3}d_backward max_pool{2,3}d_with_indices_backward": "indices",
    "multi_margin_loss_backward": "weight",
    "multilabel_margin_loss_backward": "is_target",
    "nll_loss{,2d}_backward": "total_weight",
    "slow_conv3d{,_forward} thnn_conv2d internal_slow_conv2d_forward": "bias",
    "slow_conv_transpose{2,3}d internal_conv_depthwise2d": "bias",
    "histogram": "weight",
}
MOVED_FORWARD = {
    name: moved.split() for names, moved in _TENSORS_FIRST.items() for name in words_of(names)
}
"""Per operator, the parameters that come ahead of its attributes whatever the schema's order."""

STAYS_IN_FRONT = {"histogram": ["bins"]}
"""Attributes that those parameters do not pass."""

MOVED_LAST = {"rrelu_with_noise": ["noise"]}

ALSO_UPDATED = {
    "native_batch_norm": ["running_mean", "running_var"],
    "internal_compute_linear_combination": ["out"],
}
"""Tensors that are both read and written, though the schema does not say so."""

COMPARISONS = words_of("eq ne not_equal ge gt greater{,_equal} le lt less{,_equal} isin")

MASKS = {
    **dict.fromkeys(("masked_fill", "masked_select"), "mask"),
    "index": "indices",
    "where": "condition",
}
"""Inputs for which ATen wants bool. uint8 stands for it too, since C++ has no such dtype."""

NEED_BOOL_OUTPUTS = words_of("isin isneginf isposinf signbit")
"""Operators whose kernel refuses a uint8 output, which other predicates take."""

FUNCTIONAL = words_of("binary_cross_entropy{,_backward} internal_int_mm normal rrelu_with_noise")
"""Operators whose `out` kernel does not size its outputs, or misuses them. Their functional
overload runs instead."""

NEED_DENSE_INPUTS = words_of("""
    {adaptive,fractional}_max_pool{2,3}d_backward internal_slow_conv2d_backward
    native_batch_norm internal_{native_batch_norm_legit,batch_norm_with_update}
    internal_convert_indices_from_{coo_to_csr,csr_to_coo} {,nan}median
""")
"""Operators whose kernel misreads an input that is not contiguous, and so gets a copy of it."""

SPARE_OUTPUTS = {
    **dict.fromkeys(
        words_of("native_batch_norm internal_{native_batch_norm_legit,batch_norm_with_update}"),
        ("save_mean", "save_invstd", "reserve"),
    ),
    "internal_linalg_eigh": ("eigenvectors",),
    "internal_linalg_svd": ("U", "Vh"),
    "linalg_lstsq": ("residuals", "rank", "singular_values"),
    "linalg_qr": ("Q",),
    "log_sigmoid_forward": ("buffer",),
    "lu_unpack": ("P", "L", "U"),
}
"""Outputs that some modes or devices do not compute. They may then have any shape."""

LOSSES = words_of("""
    binary_cross_entropy {huber,mse,multi_margin,smooth_l1,soft_margin}_loss
    {multilabel_margin_loss,nll_loss,nll_loss2d}{,_forward}
""")
"""Their callers may give a reduced result a larger output, since ATen uses it as scratch space."""

WRITES_DIRECTLY = words_of("""
    absolute arc{cos,sin,tan}{,h} arctan2 divide fix floor_divide greater{,_equal} less{,_equal}
    multiply negative not_equal subtract true_divide
    special_{digamma,erf,erfc,erfinv,exp2,expit,expm1,gammaln,i0,log1p,logit,psi,round,sinc,xlogy}
    {elu,gelu,hardshrink,hardsigmoid,hardtanh,leaky_relu,softplus,softshrink}_backward hardswish glu
    addbmm addmm addmv baddbmm bmm mm mv
    concatenate {,column_,d,h,row_,v}stack tril triu cumprod cumsum internal_{,log_}softmax
""")
"""Besides those that torch tags as pointwise or as reductions: operators that never resize an
output of the right shape, and whose shapes and failures do not depend on any tensor's values."""
