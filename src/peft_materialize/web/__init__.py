"""The web page of `materialize ui`, a form that runs one merge. Read the parts in this order:

server.py, own_user.py   start Gradio, and keep the machine's other users out
page.py, browser.py      the layout and the event handlers, and the scripts and styles for the browser
form.py                  turns the fields into a recipe
jobs.py                  runs each tab's job in the background
status.py, hints.py      render a job's progress and outcome
"""
