"""Ordinary calls of each operator, as the factors of the suite's cases."""

_LOSS = ["plain", "labels=ignored,label_smoothing=0.2", "labels=ignored,reduction=none"]

EXAMPLES = {
    "adamw": ["plain", "lr=0.1,weight_decay=0.3,step=0"],
    "attention": [
        "causal=true,depth=8",
        "mask=bool,bias=normal,scale=0.3,kv_heads=2,keys=11,depth=8",
    ],
    "compositional_attention": ["plain", "mask=bool,causal=true,rules=2"],
    "cross_entropy": _LOSS,
    "fp8_linear": ["bias=normal,x_scale=37.3,weight_scale=256.0,gradient_scale=3000.0"],
    "gelu": ["plain", "approximate=true"],
    "layer_norm": ["weight=normal,bias=normal", "eps=0.001,rank=3"],
    "linear": ["bias=normal", "rank=3"],
    "linear_cross_entropy": ["bias=normal", *_LOSS[1:]],
    "mha": ["causal=true", "context=given,mask=bool,bias=normal,kv_heads=2,keys=7"],
    "quantize_fp8": ["scale=37.3", "format=e5m2"],
    "rms_norm": ["weight=normal", "weight=normal,offset=1.0,eps=0.001,rank=3"],
    "rotary": ["plain", "interleaved=true,tables=each,rotated=16"],
    "softmax": ["plain", "mask=bool,bias=normal,scale=0.37", "axis=1"],
    "swiglu": ["plain"],
    "unscale_gradients": ["plain", "overflow=inf,scale=1000.0"],
    "update_fp8_scale": ["plain", "margin=1,algorithm=most_recent,power_of_two=true"],
    "update_loss_scale": ["plain", "good_steps=due", "found_inf=true"],
}
"""The first is judged in full, and in bfloat16. The others get three draws in float32."""
