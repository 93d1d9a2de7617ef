"""First names that are nothing but names: no months, verbs, places or mathematicians."""

_WOMEN = (
    "Alice Alicia Alyssa Amanda Amara Amy Andrea Angela Anna Anne Barbara Becky Bella Beth Betty "
    "Brenda Carla Carmen Caroline Cathy Chloe Cindy Claire Clara Cynthia Diana Diane Donna Elena "
    "Eliza Ella Ellen Emily Emma Erica Fatima Fiona Gina Gloria Hannah Helen Irene Isabella Jane "
    "Janet Jennifer Jenny Jessica Jill Joan Joanne Judy Julia Julie Karen Kate Katie Kayla Kylie "
    "Laura Lauren Leah Linda Lisa Lucy Marcy Maria Martha Mary Maya Megan Melanie Melissa Mia "
    "Michelle Molly Monica Nadia Nancy Natalia Natalie Nina Olivia Pam Paula Priya Rachel Rebecca "
    "Rita Sally Samantha Sandra Sara Sarah Sophia Stella Stephanie Susan Tara Tina Valerie Wendy "
    "Yuki Zoe"
)
_MEN = (
    "Aaron Adam Ahmed Alan Albert Andrew Andy Anthony Arthur Ben Benjamin Bob Brandon Brian Bruce "
    "Bryan Carl Carlos Charles Colin Craig Dan Daniel Danny Dave David Dennis Derek Diego Dylan "
    "Eddie Edward Eric Ethan Evan Felix Fred Gary George Gerald Greg Harold Harry Hassan Henry Ian "
    "Ivan Jacob Jake James Jared Jason Jeff Jeremy Jerry Jim Jimmy Joe John Johnny Jose Joseph "
    "Josh Juan Justin Keith Kenji Kevin Kyle Larry Leo Liam Luis Luke Marco Martin Matthew Michael "
    "Mike Nathan Noah Oliver Omar Oscar Patrick Paul Peter Ravi Richard Robert Roger Ryan Samuel "
    "Scott Sean Steve Ted Thomas Tim Tom Tommy Tony Tyler Victor Walter William Zach"
)
WOMEN, MEN = _WOMEN.split(), _MEN.split()
