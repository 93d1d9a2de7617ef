"""Chat templates that treat reasoning as those of current models do, for tests and experiments."""

_TURNS = (
    "{% for turn in messages %}"
    "<|im_start|>{{ turn.role }}\n{{ turn.content.split('</think>')[-1] }}<|im_end|>\n"
    "{% endfor %}"
)

# As Qwen3: the model opens its reasoning itself, and `enable_thinking=false` closes it unused.
WITH_A_SWITCH = _TURNS + (
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}"
    "<think>\n\n</think>\n\n"
    "{% endif %}{% endif %}"
)

# As DeepSeek-R1: the prompt opens the reasoning, so a response holds only its end.
ALREADY_THINKING = _TURNS + (
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)

# As gpt-oss: channels, and a system turn that states the date and the effort.
WITH_CHANNELS = (
    "<|start|>system<|message|>Today is {{ strftime_now('%Y-%m-%d') }}. "
    "Effort: {{ reasoning_effort | default('medium') }}<|end|>"
    "{% for turn in messages %}"
    "{% if turn.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ turn.thinking }}<|end|>"
    "{% endif %}"
    "<|start|>{{ turn.role }}<|message|>{{ turn.content }}<|end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
