{# Declares the first number below `length` for which a condition on `middle` holds, or else
   `length`. The condition must hold for all later ones too. #}
{% macro first_where(name, length, condition) %}
uint {{ name }} = 0;
for (uint left = {{ length }}; left > 0;) {
    const uint lower = left / 2, middle = {{ name }} + lower;
    const bool holds = {{ condition }};
    {{ name }} = holds ? {{ name }} : middle + 1;
    left = holds ? lower : left - lower - 1;
}
{%- endmacro %}
