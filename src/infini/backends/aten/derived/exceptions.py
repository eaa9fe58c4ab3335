"""Tables of the operators that depart from what their ATen schemas alone would give.

Overloads are named as in `torch.ops.aten`, and parameters as callers name them.
"""

import re


def words_of(text: str) -> frozenset[str]:
    """Returns the words of `text`, with braces expanded: `a{b,c}` gives `ab` and `ac`."""
    words: list[str] = []
    for word in text.split():
        if choice := re.search(r"\{(.*?)\}", word):
            before, after = word[: choice.start()], word[choice.end() :]
            words += words_of(" ".join(before + item + after for item in choice[1].split(",")))
        else:
            words.append(word)
    return frozenset(words)


def _by_operator(table: dict[str, str]) -> dict[str, list[str]]:
    return {name: values.split() for names, values in table.items() for name in words_of(names)}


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
"""In-place overloads that are exposed unchanged: they have no `out`, and modify `input`."""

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
MOVED_FORWARD = _by_operator(_TENSORS_FIRST)
"""For each operator, the parameters that precede its attributes, whatever the schema's order."""

STAYS_IN_FRONT = {"histogram": ["bins"]}
"""The attributes that stay ahead of the parameters in `MOVED_FORWARD`."""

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
"""The inputs that ATen needs as bool. uint8 is accepted too, as the C++ InfiniOps has no bool."""

NEED_BOOL_OUTPUTS = words_of("all any isin isneginf isposinf signbit")
"""Operators whose kernel needs a bool output, although other predicates accept uint8.

Given a uint8 output, these kernels refuse it or truncate the input to uint8.
"""

FUNCTIONAL = words_of("binary_cross_entropy{,_backward} internal_int_mm normal rrelu_with_noise")
"""Operators whose `out` kernel does not size its outputs, or misuses them. Their functional
overload runs instead."""

NEED_DENSE_INPUTS = words_of("""
    {adaptive,fractional}_max_pool{2,3}d_backward internal_slow_conv2d_backward
    native_batch_norm internal_{native_batch_norm_legit,batch_norm_with_update}
    internal_convert_indices_from_{coo_to_csr,csr_to_coo} {,nan}median
""")
"""Operators whose kernel misreads a non-contiguous input, and so is given a contiguous copy."""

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
"""The loss functions. Callers may give a reduced loss a larger output, since ATen uses that as
scratch space."""

ALSO_POINTWISE = words_of("""
    absolute arc{cos,sin,tan}{,h} arctan2 divide fix floor_divide greater{,_equal} less{,_equal}
    multiply negative not_equal subtract true_divide
    special_{digamma,erf,erfc,erfinv,exp2,expit,expm1,gammaln,i0,log1p,logit,psi,round,sinc,xlogy}
    {elu,gelu,hardshrink,hardsigmoid,hardtanh,leaky_relu,softplus,softshrink}_backward hardswish
""")
"""Pointwise operators that torch does not tag as such."""

WRITES_DIRECTLY = ALSO_POINTWISE | words_of("""
    glu addbmm addmm addmv baddbmm bmm mm mv
    concatenate {,column_,d,h,row_,v}stack tril triu cumprod cumsum internal_{,log_}softmax
""")
"""Operators that may write straight into the caller's outputs.

These never resize an output of the right shape, and their shapes and failures do not depend on any
tensor's values. Operators that torch tags as pointwise or as reductions qualify without a listing.
"""

ONLY_COMPARE_SIZES = (ALSO_POINTWISE | LOSSES) | words_of("""
    complex polar internal_add_relu special_{gammainc,gammaincc,logsumexp,multigammaln,ndtr}
    log_sigmoid{,_forward,_backward} bernoulli normal random rrelu_with_noise
    {binary_cross_entropy,nll_loss,nll_loss2d}_backward
    {huber,mse,multi_margin,multilabel_margin,smooth_l1,soft_margin}_loss_backward
    addbmm addmm addmv addr baddbmm bmm chain_matmul dot ger inner mm mv outer tensordot vdot
    internal_{addmm_activation,compute_linear_combination,int_mm} linalg_{matmul,multi_dot,vecdot}
    cum{max,min,prod,sum} {,internal_}{logcumsumexp,log_softmax} internal_softmax
    internal_{,log_}softmax_backward_data argsort msort sort {,nan}{median,quantile} mode nanmean
    {frobenius_,nuclear_,re}norm tril triu bucketize isin searchsorted
    gather index index_{add,copy,fill,reduce,select} scatter{,_add,_reduce} take
    native_batch_norm internal_{native_batch_norm_legit,batch_norm_with_update}
    cholesky{,_inverse,_solve} geqrf inverse lu_{solve,unpack} matrix_power or{g,m}qr qr slogdet svd
    triangular_solve internal_linalg_{det,eigh,slogdet,solve_ex,svd}
    linalg_{cholesky,inv,ldl_factor,lu_factor,solve}{,_ex} linalg_eig{,h,vals,valsh}
    linalg_{cond,det,householder_product,ldl_solve,lstsq,lu,lu_solve,norm,pinv,qr,slogdet}
    linalg_{matrix_norm,matrix_power,matrix_rank,solve_triangular,svd,svdvals}
""")
"""Operators that compare sizes and pass them on, but do no arithmetic on them.

A call of one is valid if the same call with smaller sizes is. Operators that torch tags as
pointwise or as reductions qualify without a listing.
"""

LAX_ON_META = words_of("""
    fractional_max_pool{2,3}d glu_backward histc internal_fft_c2r max_pool2d_with_indices
    multinomial
""")
"""Operators outside `ONLY_COMPARE_SIZES` whose meta kernel accepts shapes the real one refuses."""

INVERTS = re.compile("cholesky|inv|solve|linalg_|matrix_power")
"""Operators that may refuse a singular matrix."""

NUMBERS_THAT_CHOOSE = _by_operator(
    {
        "linalg_{,matrix_,vector_}norm": "ord",
        "linalg_cond multi_margin_loss{,_backward}": "p",
        "histc": "min max",
        "rrelu_with_noise": "lower upper",
    }
)
"""Number parameters that are valid only at certain values, or only in certain combinations."""

BOUNDED_NUMBERS = _by_operator(
    {
        "elu_backward": "alpha",
        "huber_loss": "delta",
        "leaky_relu_backward": "negative_slope",
        "normal": "std",
        "pow": "exponent",
        "bernoulli norm": "p",
        "renorm": "p maxnorm",
        "smooth_l1_loss": "beta",
        "softshrink": "lambd",
        "{,nan}quantile": "q",
    }
)
"""Numbers whose validity changes at 0 or at 1."""

ON_INTEGERS = words_of("""
    bitwise_{and,left_shift,not,or,right_shift,xor} gcd lcm
    internal_convert_indices_from_{coo_to_csr,csr_to_coo}
""")

EXACT = words_of("""
    abs absolute neg negative sgn sign ceil fix floor trunc copysign nextafter heaviside frexp
    clamp{,_max,_min} clip hardtanh{,_backward} hardshrink{,_backward} threshold{,_backward}
    {,a,cum,f}{max,min} aminmax maximum minimum {,nan}median mode kthvalue topk sort msort
    complex conj_physical nan_to_num where masked_{fill,select} diag tril triu set narrow_copy
    gather index index_{copy,fill,select} take{,_along_dim} im2col max_unpool{2,3}d
    concatenate {,column_,d,h,row_,v,internal_}stack internal_chunk_cat
    {reflection,replication}_pad{1,2,3}d {,internal_}upsample_nearest{,_exact}{1,2,3}d
    {adaptive,fractional}_max_pool{2,3}d max_pool{2,3}d_with_indices
""")
"""Operators that round nothing, and so are checked with no tolerance."""
