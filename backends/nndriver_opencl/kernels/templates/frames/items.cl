const uint item = group * {{ share }} + thread;
if (thread < {{ share }} && item < {{ items }}) {
{{ work | trim | indent(4, first=true) }}
}
